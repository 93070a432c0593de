"""One plain boot of a finalist, exactly as it would be exported."""

from autotune.engine import deployment as knobs
from autotune.engine.causes import Cause, Failure
from autotune.execution.bench import TrialFailedError
from autotune.measure.measurement import Measurement
from autotune.search.history import Boot, Outcome, Proposal, Trial
from autotune.study.pacing import REPEAT_SECONDS, REPEATS
from autotune.study.sitting import MOST_FAULTS, Sitting


class Proving(Sitting):
    def conduct(self, trial: Trial, stress: bool) -> Boot:
        """The boot has a `retry` if its failure is not the last word, or the study was stopped."""
        failure = None
        try:
            self.start()
            self._prove(trial, stress)
        except TrialFailedError as error:
            failure = error.failure
        finally:
            try:
                self.stop()
                if failure:
                    self.boot = self.boot.but(failure=failure, retry=self._retry(trial, failure, stress))
            finally:
                self.boot = self.end()
        return self.boot

    def _retry(self, trial: Trial, failure: Failure, first: bool) -> Proposal | None:
        proposal, estimate = self.boot.proposal, self.boot.facts.estimated_max_model_len
        if self.is_machine_fault(failure) and proposal.faults < MOST_FAULTS:
            return proposal.but(faults=proposal.faults + 1)
        # A length that the search fitted can miss on a plain boot, which may compile and so leave less room.
        fitted = first and knobs.LENGTH in trial.settings and proposal.settings == trial.settings
        if failure.cause is Cause.KV_CACHE_TOO_SMALL and estimate and fitted:
            shorter = trial.settings | {knobs.LENGTH: self.problem.objective.usable_length(estimate, estimate)}
            return proposal.but(settings=shorter, booted=shorter)
        return None

    def _prove(self, trial: Trial, stress: bool) -> None:
        workload, objective = self.ledger.state.workload, self.problem.objective
        self.check_output()
        self.run("warming up", workload.warm_up())
        measurements: list[Measurement] = []
        while len(measurements) < 2 or (
            len(measurements) < REPEATS and sum(m.seconds for m in measurements) < REPEAT_SECONDS
        ):
            measurements.append(self.run("measuring", workload))
        context = min(self.context, trial.context or self.context) if objective.name == "context" else self.context
        boot = self.boot.but(measurements=tuple(measurements), context=context, retry=None)
        if stress:
            alone = (
                measurements[-1] if workload.in_flight == 1 else self.run("timing one stream", workload.single_stream())
            )
            crowd = workload.crowd(self.shape.seqs, context).but(sampled=not self.random_weights)
            self.run(f"stressing with {self.shape.seqs} requests", crowd)
            boot = boot.but(single_stream=alone, proof=self.fill_context(context), stressed=True)
        self.check_output()
        # The first boot settles the limits. Later ones refine the gain, and would disqualify by chance.
        self.boot = boot.but(violations=objective.violations(boot, self._yardstick_for(trial)) if stress else {})

    def _yardstick_for(self, trial: Trial) -> Outcome | None:
        reference = self.ledger.history.reference
        if reference is None or reference.number == trial.number:
            return None
        return next(reversed(self.ledger.history.proofs(reference)), reference)
