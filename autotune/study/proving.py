"""One plain boot of a finalist, exactly as it would be exported."""

from autotune.execution.bench import TrialFailedError
from autotune.measure.measurement import Measurement
from autotune.search.history import Boot, Trial
from autotune.study.pacing import REPEAT_SECONDS, REPEATS
from autotune.study.sitting import MOST_FAULTS, Sitting


class Proving(Sitting):
    def conduct(self, trial: Trial, stress: bool) -> Boot:
        """The boot keeps its `retry` if the machine was at fault, or the study was stopped."""
        try:
            self.start()
            self._prove(trial, stress)
        except TrialFailedError as error:
            fault = self.is_machine_fault(error.failure) and self.boot.proposal.faults < MOST_FAULTS
            self.boot = self.boot.but(failure=error.failure, retry=self.boot.retry if fault else None)
        finally:
            try:
                self.stop()
            finally:
                self.boot = self.end()
        return self.boot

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
            output = min(max(workload.output_tokens.high, 8), 128, context // 2)
            crowd = workload.burst(self.shape.seqs, min(8, context // 2), output).but(sampled=not self.random_weights)
            self.run(f"stressing with {self.shape.seqs} requests", crowd)
            boot = boot.but(single_stream=alone, proof=self.fill_context(context), stressed=True)
        self.check_output()
        reference = self.ledger.history.reference
        fresh = self.ledger.history.proofs(reference) if reference and reference is not trial else []
        against = None if reference is trial else fresh[-1] if fresh else reference
        violations = objective.violations(boot, against)
        if not stress:
            # The first boot settles the limits. Later ones refine the gain, and would disqualify by chance.
            violations = {}
        self.boot = boot.but(violations=violations)
