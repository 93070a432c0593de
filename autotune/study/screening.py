"""One boot of the search: measure the proposal, then screen other batch limits while that pays."""

import math

from autotune.engine import deployment as knobs
from autotune.engine.causes import Cause, Failure
from autotune.engine.deployment import Settings
from autotune.engine.live_limits import Limits
from autotune.execution.bench import OutOfTimeError, TrialFailedError
from autotune.measure.measurement import Measurement
from autotune.measure.sizing import fit_context, keep_rows_that_fit, size_workload
from autotune.search.history import Outcome, Step
from autotune.study.budget import may_boot, may_screen, reserve, search_deadline, worth_trying
from autotune.study.shortcuts import plainer_retry
from autotune.study.sitting import MOST_FAULTS, Sitting

_MOST_REPEATS = 3
_LOSING = 1.5
"""A measurement that takes so many times the leader's is abandoned."""
_LEAST_REQUESTS_FOR_LATENCY = 4
_MOST_CUTS = 3
_FEWEST_SCREENED = 3
"""Settings beside the baseline that a study measures where it needs no boot for them, however little they promise."""
_MATTERS_SHARE, _PROBE_SHARE = 0.05, 0.015
"""Of the budget: a prompt of full length that may take more than the first is timed with one of the second."""


class Screening(Sitting):
    _trying: Settings | None = None
    _trials = 0
    """On this boot. After the first, the proposal has been answered."""
    _next_best_rate: float | None = None
    """The gain a second to expect from another boot instead."""

    def conduct(self) -> bool:
        """True if the machine was at fault."""
        failure = None
        try:
            self.start()
            self.check_output()
            self._warm_up()
            self._try(self.boot.proposal.settings)
            self._time_long_prompt()
            while (settings := self._next_settings()) is not None:
                self._try(settings)
            self.check_output()
        except TrialFailedError as error:
            failure = error.failure
        except OutOfTimeError:
            pass
        finally:
            try:
                self.stop()
                fault = self._settle(failure) if failure else False
            finally:
                self.end()
        return fault

    def _warm_up(self) -> None:
        ledger, workload, objective = self.ledger, self.problem.workload, self.problem.objective
        if ledger.state.yardstick.workload:
            return self.warm_up()
        if workload.rows:
            with self.doing(Step.SIZING):
                lengths = self.lease.bench.count_tokens(workload.rows, self.time_left(booting=False))
            workload = keep_rows_that_fit(workload, lengths, self.context)
            if dropped := len(self.problem.workload.rows) - len(workload.rows):
                ledger.note(f"{dropped} of the workload's requests do not fit the context, and are not sent.")
        # Kernels that compile on first use must not make the server look slow to the sizing.
        self.run(Step.SIZING, workload.burst(min(workload.in_flight, 4), min(16, self.context // 2), 4))
        least = [_LEAST_REQUESTS_FOR_LATENCY if objective.name == "latency" else 1]
        sizing = size_workload(
            fit_context(workload, self.context, keep_lengths=bool(objective.slos)),
            lambda pilot: self.run(Step.SIZING, pilot).seconds,
            ledger.total,
            least_requests=max(least + [slo.least_requests for slo in objective.slos]),
            keep_lengths=bool(objective.slos),
        )
        ledger.fix_yardstick(workload=sizing.workload, shortened=sizing.shortened, seconds=sizing.seconds)
        ledger.watcher.say(f"Each measurement is {sizing.workload}.")
        if ledger.state.pace.load / 2 > self.time_left(booting=False):
            raise OutOfTimeError
        return None

    def _time_long_prompt(self) -> None:
        """The winner must serve a prompt of full length, and short ones say little about how long that takes."""
        ledger, reference, longest = self.ledger, self.ledger.history.reference, 0
        if self.problem.objective.name == "context" or not reference or reference.boot != self.boot.number:
            return
        for _ in range(_MOST_CUTS):
            with ledger.lock:
                costs = ledger.updated_search().costs
            lengths = (self.context >> halvings for halvings in range(self.context.bit_length()))
            length = next((n for n in lengths if costs.long_prompt(n).likely <= _PROBE_SHARE * ledger.total), 0)
            if costs.long_prompt(self.context).high < _MATTERS_SHARE * ledger.total or length < max(2 * longest, 64):
                return
            self.record(long_prompt=self.fill_context(longest := length))

    def _try(self, settings: Settings) -> None:
        self._trying = settings
        limits, objective = self._limits_of(settings), self.problem.objective
        give_up_after, to_beat = self._bar()
        measurements: list[Measurement] = []
        # Only a setting that may lead is worth repeating.
        while not measurements or (
            len(measurements) < _MOST_REPEATS
            and self.ledger.state.pace.repeats(measurements)
            and not measurements[-1].abandoned
            and math.log(objective.mean_speed(measurements, self.boot.gpus)) > to_beat
        ):
            measurements.append(self.run(Step.MEASURING, self.ledger.state.search_workload, limits, give_up_after))
        settings, context = self._with_fitted_length(settings)
        proof = None
        if objective.name == "context":
            settings, context, proof = self._serve_longest(settings, context)
        outcome = Outcome(measurements=measurements, proof=proof, context=context)
        with self.ledger.lock:
            if outcome.status != "abandoned":
                outcome = outcome.but(violations=objective.violations(outcome, self.ledger.history.reference))
            self.ledger.add_trial(settings, outcome, self.boot.number)
        self._trying, self._trials = None, self._trials + 1

    def _serve_longest(self, settings: Settings, length: int) -> tuple[Settings, int, Measurement]:
        """A shorter prompt is read sooner, so a length that misses a latency limit is cut until it keeps it."""
        proof = self.fill_context(length)
        for _ in range(_MOST_CUTS if settings else 0):
            slos = (slo for slo in self.problem.objective.slos if slo.metric != "tpot")
            excess = max((slo.observed_ms([proof]) / slo.limit_ms for slo in slos), default=0)
            if excess <= 1 or (shorter := int(0.9 * length / excess) // 16 * 16) < self.ledger.state.workload.longest:
                break
            settings, length = self.problem.tidy(settings | {knobs.LENGTH: shorter}), shorter
            proof = self.fill_context(length)
        return settings, length, proof

    def _bar(self) -> tuple[float | None, float]:
        """After how long a measurement has clearly lost, and the log speed that may lead."""
        with self.ledger.lock:
            if not self.ledger.history.reference:
                return None, -math.inf
            beliefs = self.ledger.updated_search().beliefs
            leader, objective = beliefs.ranked[0], self.problem.objective
            comparable = (
                leader.status == "complete" and objective.name != "context" and not self.ledger.state.workload.natural
            )
            share = self.problem.gpus(leader.settings) / self.boot.gpus if objective.per_gpu else 1
            limit = _LOSING * leader.measurements[0].seconds * share + 1
            return limit if comparable else None, beliefs.speed(leader) - 0.01

    def _limits_of(self, settings: Settings) -> Limits | None:
        if self.limits is None:
            return None
        # Where the settings leave a limit as it was booted, the scheduler knows its value best.
        wanted, booted = self.problem.limits(settings), self.problem.limits(self.boot.proposal.booted)
        return Limits(
            *(
                real if ask == own else min(ask, real)
                for ask, own, real in zip(wanted, booted, self.limits, strict=True)
            )
        )

    def time_left(self, booting: bool) -> float:
        with self.ledger.lock:
            return search_deadline(self.ledger.updated_search(), self.ledger.budget(), booting)

    def start(self) -> None:
        super().start()
        proposal = self.boot.proposal
        if self.limits is None and proposal.booted != proposal.settings:
            raise TrialFailedError(Failure(cause=Cause.UNKNOWN, evidence="autotune_limits is not at work."))

    def _with_fitted_length(self, settings: Settings) -> tuple[Settings, int]:
        """Write out the length that `auto` came to, unless `auto` is the user's own choice to keep."""
        objective, capacity = self.problem.objective, self.boot.facts.capacity or self.context
        searching = objective.name == "context"
        if self.shape.length and not (searching and capacity < self.context * objective.streams):
            return settings, self.context
        if not searching and knobs.LENGTH not in settings:
            return settings, self.context
        length = objective.usable_length(capacity, self.context)
        if length < 16:
            evidence = f"The cache holds {capacity} tokens, too few for {objective.streams} requests."
            raise TrialFailedError(Failure(cause=Cause.KV_CACHE_TOO_SMALL, evidence=evidence))
        return (self.problem.tidy(settings | {knobs.LENGTH: length}) if settings else settings), length

    def _next_settings(self) -> Settings | None:
        ledger = self.ledger
        with ledger.lock:
            if self.limits is None or ledger.trials_left() <= 0 or not ledger.history.reference:
                return None
            search, budget = ledger.updated_search(), ledger.budget()
            held, owed = reserve(search, budget), len(ledger.history.trials) <= _FEWEST_SCREENED
            options = (o for o in search.other_limits(self.boot, self.limits) if owed or worth_trying(budget, o))
            option = next((o for o in options if may_screen(search, budget, held, o, self._trials)), None)
            if option is None:
                return None
            if self._next_best_rate is None:
                others = ledger.updated_search(with_pending=True).candidates()
                self._next_best_rate = next((c.rate for c in others if may_boot(search, budget, held, c)), 0)
            # With few trials left, each counts as much as a boot.
            scarce = ledger.trials_left() < 20
            seconds = (search.costs.trial(self.boot.proposal.booted) if scarce else option.cost).likely
            if option.gain / seconds < 0.3 * self._next_best_rate:
                return None
            ledger.active[self.boot.number].owes_trial = True
            return option.settings

    def _settle(self, failure: Failure) -> bool:
        """Retry the proposal if the failure may not be its own, and otherwise record it as a trial."""
        ledger, proposal = self.ledger, self.boot.proposal
        with ledger.lock:
            fault = self.is_machine_fault(failure)
            if self._trials:
                self.record(failure=failure)
                if self._trying is not None and not fault and "autotune_limits" not in failure.evidence:
                    ledger.add_trial(self._trying, Outcome(failure=failure), self.boot.number)
                return fault
            if fault and proposal.faults < MOST_FAULTS:
                retry = proposal.but(retry_of=self.boot.number, faults=proposal.faults + 1)
                self.record(failure=failure, retry=retry)
            elif plainer := plainer_retry(self, failure):
                self.record(failure=failure, retry=plainer)
            else:
                self.record(failure=failure)
                ledger.add_trial(proposal.settings, Outcome(failure=failure), self.boot.number)
            return fault
