"""Confirmation: plain boots that make a finalist safe to export, and then tell how sure its gain is."""

from dataclasses import replace

from autotune.engine.deployment import Settings
from autotune.errors import StudyError
from autotune.execution.pool import Lease, Pool
from autotune.search.history import Boot, Proposal, Trial
from autotune.study.budget import first_plain_boot
from autotune.study.comparison import Comparison, compare
from autotune.study.finalist import choose_finalist
from autotune.study.ledger import Ledger
from autotune.study.proving import Proving
from autotune.study.state import Ending, Verdict
from autotune.study.verdict import best_lossless, judge, kept_or_replaced

_MOST_PAIRS = 6
"""That one run adds for a finalist. A resume that is meant to settle a verdict adds as many as it takes."""
_MOST_PAIRS_TO_SETTLE = 24


class Confirmation:
    def __init__(self, ledger: Ledger, pool: Pool, settles: Trial | None = None) -> None:
        """`settles` is the finalist of an unsure verdict. It is then kept, unless it fails."""
        self._ledger, self._pool, self._history = ledger, pool, ledger.history
        self._settles = settles.number if settles else None
        self._last_lease: Lease | None = None
        self._given_up: set[int | None] = set()
        """The trials whose plain boot was cut off, or failed without ruling them out."""

    def advance(self) -> bool:
        """Make the finalist safe, or else compare it with the baseline. False if nothing was left to boot."""
        boots = len(self._history.boots)
        finalist = self._finalist()
        if isinstance(finalist, dict):
            self._boot(finalist, stress=True)
        elif finalist and finalist.number not in self._history.confirmed():
            self._boot_if_it_fits(finalist, stress=True)
        elif finalist and finalist is not self._history.reference:
            self._compare(finalist)
        return len(self._history.boots) > boots

    def verdict(self, ended: Ending) -> Verdict:
        ledger, finalist = self._ledger, self._finalist(may_add_trial=False)
        assert not isinstance(finalist, dict)
        rival = finalist if finalist is not self._history.reference else None
        comparison = self._comparison(rival) if rival and rival.number in self._history.confirmed() else None
        verdict = judge(ledger.updated_search(), ledger.budget(), finalist, comparison, ended)
        verdict = verdict.but(confirmed_from=self._since(finalist))
        return kept_or_replaced(self._history, ledger.state.progress.verdict, verdict)

    def _finalist(self, may_add_trial: bool = True) -> Trial | Settings | None:
        if self._settles is not None and (kept := self._history.trials[self._settles]).status == "complete":
            return kept
        budget = self._ledger.budget()
        may_add_trial = may_add_trial and self._settles is None and None not in self._given_up
        return choose_finalist(
            self._ledger.updated_search(), budget if may_add_trial else replace(budget, trials_left=0)
        )

    def _compare(self, finalist: Trial) -> None:
        standing = self._ledger.state.progress.verdict
        if standing and standing.finalist == finalist.number and not standing.unsure:
            return
        comparison = self._comparison(finalist)
        reference, ours, theirs = comparison.reference, len(comparison.ours), len(comparison.theirs)
        unsafe = not reference.miss and reference.number not in self._history.confirmed()
        most = _MOST_PAIRS if self._settles is None else _MOST_PAIRS_TO_SETTLE
        if not comparison.settled and min(ours, theirs) < most:
            boots = len(self._history.boots)
            # ABBA order: a steady drift then weighs on both sides alike.
            for trial in (reference, finalist) if theirs % 2 or theirs < ours else (finalist, reference):
                if len(self._history.proofs(trial, self._since(finalist))) > min(ours, theirs):
                    continue
                # The baseline is stressed only if it may be what is exported.
                stress = trial is reference and unsafe and not comparison.finalist_wins
                if not self._boot_if_it_fits(trial, stress):
                    break
            if len(self._history.boots) > boots:
                return
        if comparison.finalist_wins:
            lossless = best_lossless(self._ledger.updated_search(), finalist)
            if lossless and lossless is not reference and lossless.number not in self._history.confirmed():
                self._boot_if_it_fits(lossless, stress=True, needed=False)
        elif unsafe:
            self._boot_if_it_fits(reference, stress=True)

    def _comparison(self, finalist: Trial) -> Comparison:
        same_workload = self._ledger.state.yardstick.shortened is None
        return compare(self._ledger.updated_search(), finalist, self._since(finalist), same_workload)

    def _since(self, finalist: Trial | None) -> int:
        progress = self._ledger.state.progress
        kept = progress.verdict and finalist and progress.verdict.finalist == finalist.number
        return progress.verdict.confirmed_from if progress.verdict and kept else progress.confirmed_from

    def _boot_if_it_fits(self, trial: Trial, stress: bool, needed: bool = True) -> bool:
        """True if it served. A boot without which nothing is exported is begun whenever it may end in time."""
        search, budget = self._ledger.updated_search(), self._ledger.budget()
        seconds = first_plain_boot(search, trial) if stress else search.costs.plain_boot(trial)
        fits = seconds.low <= budget.deadline if stress and needed else seconds.likely <= budget.left
        # Only the baseline's first plain boot, which the gain rests on, may run into the budget's grace.
        first = needed and not self._history.proofs(trial) and seconds.high <= budget.deadline
        if trial.number in self._given_up or not (fits or first):
            return False
        boot = self._boot(self._history.trials[trial.number], stress)
        return bool(boot.measurements) and not boot.failure

    def _boot(self, finalist: Trial | Settings, stress: bool) -> Boot:
        if isinstance(finalist, Trial):
            number, settings, reason = finalist.number, finalist.settings, f"confirming trial {finalist.number}"
        else:
            number, settings, reason = None, finalist, "a new trial, confirmed on the same boot"
        proposal = Proposal(settings=settings, booted=settings, reason=reason, stressed=number is None)
        while True:
            # The same cards for both sides, and nothing else running.
            lease = self._last_lease = self._pool.lease(self._ledger.problem.gpus(settings), prefer=self._last_lease)
            if lease is None:
                raise StudyError("Too few GPUs are left to confirm the result. Check them, and resume the study.")
            boot = Proving(self._ledger, lease, self._ledger.begin_boot(lease, proposal, number)).conduct(stress)
            fault = bool(boot.retry and boot.retry.faults > proposal.faults)
            self._ledger.note_set_aside(self._pool.release(lease, machine_fault=fault))
            if not (boot.retry and boot.failure):
                break
            proposal, number, self._last_lease = boot.retry, boot.confirms, None
        if boot.retry or (boot.failure and number is not None):
            self._given_up.add(number)
        return boot
