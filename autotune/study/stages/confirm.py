"""Confirmation: plain boots that make a finalist safe to export, and then tell how sure its gain is."""

from autotune.errors import StudyError
from autotune.execution.pool import Lease, Pool
from autotune.search.history import Boot, Proposal, Trial
from autotune.study.decisions.next_plain_boots import PlainBoot, conclude, fits, next_plain_boots
from autotune.study.recorder import Recorder
from autotune.study.stages.proving import Proving
from autotune.study.state import Ending, Verdict
from autotune.study.view import StudyView


class Confirmation:
    def __init__(self, view: StudyView, recorder: Recorder, pool: Pool, settles: int | None = None) -> None:
        """`settles` is the finalist of an unsure verdict. It is then kept, unless it fails."""
        self._view, self._recorder, self._pool, self._settles = view, recorder, pool, settles
        self._last_lease: Lease | None = None
        self._given_up: set[int | None] = set()

    def advance(self) -> bool:
        """Make the next plain boots. Returns whether there was any to make."""
        with self._view.now() as now:
            planned = next_plain_boots(now, self._settles, self._given_up)
        booted = False
        for plain in planned:
            with self._view.now() as now:
                if not fits(now, plain, self._given_up):
                    break
            boot, booted = self._boot(plain), True
            if boot.failure or not boot.measurements:
                break
        return booted

    def verdict(self, ended: Ending) -> Verdict:
        with self._view.now() as now:
            return conclude(now, self._settles, ended)

    def _boot(self, plain: PlainBoot) -> Boot:
        if isinstance(plain.of, Trial):
            number, reason = plain.of.number, f"confirming trial {plain.of.number}"
            settings = self._view.state.history.trials[number].settings
        else:
            number, settings, reason = None, plain.of, "a new trial, confirmed on the same boot"
        proposal = Proposal(
            settings=settings, booted=settings, reason=reason, stressed=number is None, import_ahead=plain.import_ahead
        )
        while (boot := self._prove(proposal, number, plain.stress)).retry and boot.failure:
            proposal, number, self._last_lease = boot.retry, boot.confirms, None
        if boot.retry or (boot.failure and number is not None):
            self._given_up.add(number)
        return boot

    def _prove(self, proposal: Proposal, confirms: int | None, stress: bool) -> Boot:
        """Both sides get the same cards, and nothing else runs."""
        deployment = self._view.state.problem.deployment
        width = deployment.shape(proposal.settings).all_gpus if deployment.gpus else 1
        if (lease := self._pool.lease(width, prefer=self._last_lease)) is None:
            raise StudyError("Too few GPUs are left to confirm the result. Check them, and resume the study.")
        self._last_lease, begun = lease, self._recorder.begin_boot(lease, proposal, confirms)
        boot = Proving(lease, begun, self._view, self._recorder, stress).run()
        fault = bool(boot.retry and boot.retry.faults > proposal.faults)
        self._recorder.note_set_aside(self._pool.release(lease, machine_fault=fault))
        return boot
