"""One plain boot of a finalist, exactly as it would be exported."""

from autotune.engine import deployment as knobs
from autotune.engine.causes import Cause, Failure
from autotune.execution.bench import OutOfTimeError, TrialFailedError
from autotune.measure.measurement import Measurement
from autotune.measure.workload import Workload
from autotune.search.costs import STRESS_SECONDS
from autotune.search.history import Boot, Outcome, Proposal, Step, Trial
from autotune.study.sitting import MOST_FAULTS, Sitting


class Proving(Sitting):
    def conduct(self, stress: bool) -> Boot:
        """The boot has a `retry` if its failure is not the last word, or it was cut off."""
        failure = None
        try:
            self.start()
            self._prove(stress)
        except TrialFailedError as error:
            failure = error.failure
        except OutOfTimeError:
            pass
        finally:
            try:
                self.stop()
                if failure:
                    self.boot = self.boot.but(failure=failure, retry=self._retry(failure, stress))
                if failure and not self.boot.retry and self.boot.confirms is None:
                    self.ledger.add_trial(self.boot.proposal.settings, Outcome(failure=failure), self.boot.number)
            finally:
                self.boot = self.end()
        return self.boot

    def time_left(self, booting: bool) -> float:
        return self.ledger.budget().deadline

    def _retry(self, failure: Failure, first: bool) -> Proposal | None:
        proposal, estimate = self.boot.proposal, self.boot.facts.estimated_max_model_len
        if self.is_machine_fault(failure) and proposal.faults < MOST_FAULTS:
            return proposal.but(faults=proposal.faults + 1)
        # A length that the search fitted can miss on a plain boot, which may compile and so leave less room.
        searched = self.boot.confirms is not None and self.ledger.history.trials[self.boot.confirms].settings
        fitted = first and proposal.settings == searched and knobs.LENGTH in proposal.settings
        if failure.cause is Cause.KV_CACHE_TOO_SMALL and estimate and fitted:
            shorter = proposal.settings | {knobs.LENGTH: self.problem.objective.usable_length(estimate, estimate)}
            return proposal.but(settings=shorter, booted=shorter)
        return None

    def _prove(self, stress: bool) -> None:
        state, objective = self.ledger.state, self.problem.objective
        self.check_output()
        self.warm_up()
        measurements = self._measure(state.workload)
        if self.boot.confirms is None:
            self._add_own_trial(self._measure(state.search_workload) if state.yardstick.shortened else measurements)
        assert self.boot.confirms is not None
        trial = self.ledger.history.trials[self.boot.confirms]
        context = min(self.context, trial.context or self.context) if objective.name == "context" else self.context
        seen: dict[str, object] = {"measurements": tuple(measurements), "context": context, "retry": None}
        if stress:
            workload = state.workload
            alone = measurements[-1] if workload.in_flight == 1 else self.run(Step.STRESSING, workload.single_stream())
            crowd = workload.crowd(self.shape.seqs, context).but(sampled=not self.random_weights)
            self.run(Step.STRESSING, crowd, give_up_after=STRESS_SECONDS)
            seen |= {"single_stream": alone, "proof": self.fill_context(context), "stressed": True}
        self.check_output()
        boot = self.boot.but(**seen)
        # The first boot settles the limits. Later ones refine the gain, and would disqualify by chance.
        self.boot = boot.but(violations=objective.violations(boot, self._yardstick_for(trial)) if stress else {})

    def _measure(self, workload: Workload) -> list[Measurement]:
        measurements: list[Measurement] = []
        while self.ledger.state.pace.repeats(measurements):
            measurements.append(self.run(Step.MEASURING, workload))
        return measurements

    def _add_own_trial(self, measurements: list[Measurement]) -> None:
        outcome = Outcome(measurements=measurements, context=self.context)
        violations = self.problem.objective.violations(outcome, self.ledger.history.reference)
        trial = self.ledger.add_trial(self.boot.proposal.settings, outcome.but(violations=violations), self.boot.number)
        self.record(confirms=trial.number)

    def _yardstick_for(self, trial: Trial) -> Outcome | None:
        reference = self.ledger.history.reference
        if reference is None or reference.number == trial.number:
            return None
        return next(reversed(self.ledger.history.proofs(reference)), reference)
