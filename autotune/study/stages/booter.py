"""Making plain boots, one at a time and on the same cards."""

from autotune.engine.knobs import AUTO, LENGTH, Settings
from autotune.errors import StudyError
from autotune.execution.pool import Lease, Pool
from autotune.search.cut import is_lossy
from autotune.search.history import Boot, Proposal, Trial
from autotune.search.models.costs import Seconds
from autotune.study.decisions.budget import Budget, first_plain_boot
from autotune.study.decisions.lower_share import for_first_soak, headroom_retry
from autotune.study.decisions.shortcuts import imports_ahead
from autotune.study.recorder import Recorder
from autotune.study.stages.control import run_for_answers
from autotune.study.stages.proving import Proving
from autotune.study.view import StudyView


class Booter:
    """The runner of one study's plain boots, which retries where the machine was at fault."""

    def __init__(self, view: StudyView, recorder: Recorder, pool: Pool) -> None:
        self._view, self._recorder, self._pool = view, recorder, pool
        self._last_lease: Lease | None = None
        self._asked_for_answers = False
        self.given_up: set[int | None] = set()
        """The trials whose plain boot has failed or was cut off in this run. They are not booted again."""

    def budget(self) -> Budget:
        return self._view.budget()

    def seconds(self, trial: Trial, stress: bool) -> Seconds:
        with self._view.now() as now:
            return first_plain_boot(now.search, trial) if stress else now.search.costs.plain_boot(trial)

    def make_safe(self, trial: Trial, needed: bool = True) -> None:
        """Give a trial its stressed boot, if it lacks one. A `needed` boot is begun whenever it may end in time."""
        history = self._view.state.history
        is_safe = trial.number in history.confirmed() and any(boot.soak for boot in history.proofs(trial))
        if trial.status != "complete" or is_safe or trial.number in self.given_up:
            return
        seconds, budget = self.seconds(trial, stress=True), self.budget()
        if seconds.low <= budget.deadline if needed else seconds.likely <= budget.left:
            self.boot(trial, stress=True)

    def take_reference(self) -> None:
        """Boot the baseline, without its lossy repairs, for the reference answers, if its own boot gave none."""
        state, reference = self._view.state, self._view.state.history.reference
        if reference is None or not state.needs_reference or self._asked_for_answers:
            return
        knobs, deployment = state.problem.space.knobs, state.problem.deployment
        exact = {name: v for name, v in reference.settings.items() if not is_lossy({name: v}, knobs, deployment)}
        exact |= {LENGTH: AUTO} if exact != reference.settings else {}
        with self._view.now() as now:
            seconds, ahead = now.search.costs.trial(exact), imports_ahead(now.search)
        if seconds.low <= self.budget().left:
            self._asked_for_answers, reason = True, "for the reference answers"
            proposal = Proposal(settings=exact, booted=exact, reason=reason, import_ahead=ahead, for_answers=True)
            self._serve(proposal, None, stress=False)

    def boot(self, trial: Trial, stress: bool, for_noise: bool = False) -> Boot:
        """Make one plain boot of a trial. One that is only `for_noise` may be forked from a vLLM imported ahead."""
        reason, ahead = f"confirming trial {trial.number}", for_noise and imports_ahead(self._view.search)
        with self._view.now() as now:
            settings = now.search.costs.plain_settings(trial)
            if stress and not now.history.proofs(trial):
                settings = for_first_soak(now.search, settings, trial)
        proposal = Proposal(settings=settings, booted=settings, reason=reason, import_ahead=ahead)
        return self._with_retries(proposal, trial.number, stress)

    def boot_new(self, settings: Settings) -> Boot:
        """Measure settings as a new trial, on a stressed boot, so that the trial is safe at once."""
        proposal = Proposal(settings=settings, booted=settings, reason="on a plain boot", stressed=True)
        return self._with_retries(proposal, None, stress=True)

    def _with_retries(self, proposal: Proposal, confirms: int | None, stress: bool) -> Boot:
        boot = self._until_no_fault(proposal, confirms, stress)
        with self._view.now() as now:
            lower = headroom_retry(now.search, boot)
        return self._until_no_fault(lower, boot.confirms, stress) if lower else boot

    def _until_no_fault(self, proposal: Proposal, confirms: int | None, stress: bool) -> Boot:
        while (boot := self._serve(proposal, confirms, stress)).retry and boot.failure:
            proposal, confirms, self._last_lease = boot.retry, boot.confirms, None
        if boot.failure or not boot.measurements:
            self.given_up.add(boot.confirms)
        return boot

    def _serve(self, proposal: Proposal, confirms: int | None, stress: bool) -> Boot:
        deployment = self._view.state.problem.deployment
        width = deployment.shape(proposal.settings).all_gpus if deployment.gpus else 1
        if (lease := self._pool.lease(width, prefer=self._last_lease)) is None:
            raise StudyError("Too few GPUs are left to confirm the result. Check them, and resume the study.")
        self._last_lease, begun = lease, self._recorder.begin_boot(lease, proposal, confirms)
        parts = lease, begun, self._view, self._recorder
        boot = run_for_answers(*parts) if proposal.for_answers else Proving(*parts, stress).run()
        fault = bool(boot.retry and boot.retry.faults > proposal.faults)
        self._recorder.note_set_aside(self._pool.release(lease, machine_fault=fault))
        return boot
