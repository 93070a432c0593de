"""Choosing the winner, and only then measuring it against the baseline in fresh, alternating boots."""

import math

from autotune.errors import StudyError
from autotune.execution.pool import Lease, Pool
from autotune.measure.statistics import Gain, estimate_gain
from autotune.search.beliefs import TIE
from autotune.search.cut import is_lossy
from autotune.search.history import Boot, Proposal, Trial
from autotune.study.ledger import Ledger
from autotune.study.pacing import proof_seconds
from autotune.study.proving import Proving
from autotune.study.state import Verdict

_MOST_FINALISTS = 3
_MOST_PAIRS = 5
_WORTH_KNOWING = 1.05
"""Once the gain is surely below this and still not proved, more boots are not worth their time."""


class Confirmation:
    def __init__(self, ledger: Ledger, pool: Pool) -> None:
        self._ledger, self._pool = ledger, pool
        self._problem, self._history = ledger.problem, ledger.history
        self._last_lease: Lease | None = None

    def run(self) -> Verdict:
        for attempt in range(_MOST_FINALISTS):
            if self._history.reference is None or (attempt and self._ledger.remaining() <= 0):
                break
            finalists = self._ledger.updated_search().beliefs.finalists()
            if not finalists:
                break
            if self._proved(finalists[0]) and (verdict := self._compare(finalists[0])):
                return self._with_lossless(verdict, finalists)
        # Every finalist failed its plain boot. The user's own launch may still stand.
        reference = self._history.reference
        stands = reference and reference.status == "complete" and self._proved(reference)
        return Verdict(winner=reference.number if reference and stands else None)

    def _compare(self, finalist: Trial) -> Verdict | None:
        """None if a later boot of the finalist fails."""
        reference = self._history.reference
        assert reference
        if reference.number == finalist.number:
            return Verdict(winner=finalist.number)
        if not self._proved(reference):
            # The baseline misses a limit or crashes, so whatever keeps the limits wins.
            seen = self._gain(finalist, reference) if self._proofs(reference) else None
            return Verdict(winner=finalist.number, finalist=finalist.number, gain=seen)
        while not self._settled(gain := self._gain(finalist, reference), finalist, reference):
            # ABBA order: a steady drift then weighs on both sides alike.
            for trial in (reference, finalist) if gain.boots % 2 else (finalist, reference):
                if len(self._proofs(trial)) <= gain.boots and self._boot(trial, stress=False).failure:
                    return None if trial is finalist else _decide(gain, finalist, reference)
        return _decide(gain, finalist, reference)

    def _settled(self, gain: Gain, finalist: Trial, reference: Trial) -> bool:
        self._ledger.updated_search()
        pair = sum(proof_seconds(self._ledger, trial, first=False) for trial in (finalist, reference))
        if gain.low == gain.high or gain.boots >= _MOST_PAIRS or self._ledger.remaining() < pair:
            return True
        if gain.boots == 1:
            return gain.high < 1
        # Every look at the data is a chance to be fooled, so an early stop asks for more than the last look.
        clear = math.log(gain.low) > 0.3 * math.log(gain.ratio) if gain.boots < 4 else True
        return (gain.proven and clear) or (not gain.proven and (gain.high < _WORTH_KNOWING or gain.ratio < 1))

    def _gain(self, finalist: Trial, reference: Trial) -> Gain:
        objective, sides = self._problem.objective, [self._proofs(trial) for trial in (finalist, reference)]
        if objective.name == "context":
            # A length that has been served is a fact and has no error. At equal lengths, speed decides.
            ratio = (sides[0][0].context or 1) / (sides[1][0].context or 1)
            if abs(math.log(ratio)) > TIE / 2:
                return Gain(ratio=ratio, low=ratio, high=ratio, boots=1)
        winner, baseline = (
            [[objective.speed(m, boot.gpus) for m in boot.measurements] for boot in side] for side in sides
        )
        # The baseline has had two boots, if the search's is counted. On a busy host they disagree.
        drift = objective.speed_ratio(sides[1][0].measurements, reference.measurements)
        return estimate_gain(winner, baseline, boot_noise=abs(math.log(drift)) / math.sqrt(2))

    def _with_lossless(self, verdict: Verdict, finalists: list[Trial]) -> Verdict:
        def lossy(trial: Trial) -> bool:
            return is_lossy(trial.settings, self._problem.space.knobs, self._problem.deployment)

        if verdict.winner is None or not lossy(self._history.trials[verdict.winner]):
            return verdict
        for trial in (trial for trial in finalists if not lossy(trial)):
            if self._ledger.remaining() < proof_seconds(self._ledger, trial) or self._proved(trial):
                return verdict.but(lossless=trial.number)
        return verdict

    def _proofs(self, trial: Trial) -> list[Boot]:
        return self._history.proofs(trial, since=self._ledger.state.progress.confirmed_from)

    def _proved(self, trial: Trial) -> bool:
        """Boots and stresses the trial, unless an interrupted run of this confirmation already has."""
        boot = next((boot for boot in self._proofs(trial) if boot.stressed), None) or self._boot(trial, stress=True)
        return boot.status == "complete"

    def _boot(self, trial: Trial, stress: bool) -> Boot:
        settings = self._history.trials[trial.number].settings  # Its first plain boot may have shortened the context.
        proposal = Proposal(settings=settings, booted=settings, reason=f"confirming trial {trial.number}")
        while True:
            # The same cards for both sides, and nothing else running.
            lease = self._last_lease = self._pool.lease(self._problem.gpus(trial.settings), prefer=self._last_lease)
            if lease is None:
                raise StudyError("Too few GPUs are left to confirm the result. Check them, and resume the study.")
            boot = Proving(self._ledger, lease, self._ledger.begin_boot(lease, proposal, trial.number)).conduct(
                trial, stress
            )
            fault = bool(boot.retry and boot.retry.faults > proposal.faults)
            self._ledger.note_set_aside(self._pool.release(lease, machine_fault=fault))
            if boot.retry is None:
                return boot
            proposal, self._last_lease = boot.retry, None


def _decide(gain: Gain, finalist: Trial, reference: Trial) -> Verdict:
    return Verdict(winner=(finalist if gain.proven else reference).number, finalist=finalist.number, gain=gain)
