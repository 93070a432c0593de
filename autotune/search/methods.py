"""How a server is measured for an objective: on a fixed load, on its longest prompt, or on a rising load."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from autotune.engine import knobs
from autotune.engine.causes import Cause, Failure
from autotune.engine.knobs import Settings
from autotune.engine.shape import Shape
from autotune.execution.worker import TrialFailedError
from autotune.measure.capacity import CapacitySearch, bracket
from autotune.measure.measurement import Measurement, Probe
from autotune.measure.workload import MOST_CONCURRENCY, Workload
from autotune.search.history import Outcome, Trial
from autotune.search.objectives.capacity import Capacity
from autotune.search.problem import Problem

_MOST_CUTS = 3
_ROOM_TO_GROW = 2.5
"""The search plans for so many times the requests that the best trial had in flight."""
_USUAL_PROBES = 3
"""A search that starts near the capacity takes so many."""
_SLACK, _SLOWEST = 1.5, 4
"""A first probe is given up at `_SLACK` times what the limits allow, or at `_SLOWEST` times the leader's."""


class TrialServer(Protocol):
    """What a method may ask of the server that a trial runs on."""

    @property
    def shape(self) -> Shape: ...

    @property
    def context(self) -> int: ...

    @property
    def capacity(self) -> int: ...

    @property
    def workload(self) -> Workload: ...

    def fill_context(self, length: int) -> Measurement: ...


class Send(Protocol):
    def __call__(self, workload: Workload, give_up_after: float | None = None) -> Measurement: ...


@dataclass(frozen=True)
class Task:
    """What a server is to be measured on."""

    workload: Workload
    """The requests. Where layouts are compared, they are in proportion to the GPUs that run."""
    stands_for: float = 1
    """The number of servers in the layout, divided by the number that run."""
    leader: Measurement | None = None
    """The measurement that a trial must beat. In a confirmation, an earlier one to start from."""
    confirms: bool = False
    give_up_after: float | None = None
    spare_seconds: float = math.inf
    """The time that a method with several loads may take, and still leave time to confirm the launch."""


@dataclass(frozen=True)
class Measured:
    """A trial's outcome, and its settings with what the server chose written out."""

    settings: Settings
    outcome: Outcome


def method_for(problem: Problem) -> "FixedLoad":
    objective = problem.objective
    return (RisingLoad if objective.chooses_load else FixedLoad if objective.scores_workload else LongestPrompt)(
        problem
    )


class FixedLoad:
    """The usual method, which sends the workload as it is."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.objective = problem, problem.objective

    def planned_workload(self, workload: Workload, trials: Sequence[Trial]) -> Workload:
        """The workload by which the search reasons about batch limits and the cache."""
        return workload

    def measure(self, send: Send, task: Task) -> Measurement:
        return send(task.workload, task.give_up_after)

    def seconds_to_measure(self, like: Measurement, confirms: bool) -> float | None:
        """How long it takes to measure a launch like the one that gave this measurement. None if that does not tell."""
        return like.seconds

    def finish_trial(self, server: TrialServer, settings: Settings, measurements: Sequence[Measurement]) -> Measured:
        """The trial, once its workload is measured. A length of `auto` is written out, unless it is the user's own."""
        length = server.context
        if not server.shape.length and knobs.LENGTH in settings:
            length = self._fitted_length(server)
            settings = self.problem.tidy(settings | {knobs.LENGTH: length})
        return Measured(settings, Outcome(measurements=measurements, context=length))

    def _fitted_length(self, server: TrialServer) -> int:
        if (length := self.objective.usable_length(server.capacity, server.context)) < 16:
            evidence = f"The cache holds {server.capacity} tokens, too few for {self.objective.streams} requests."
            raise TrialFailedError(Failure(cause=Cause.KV_CACHE_TOO_SMALL, evidence=evidence))
        return length


class LongestPrompt(FixedLoad):
    """The method for the longest context, which counts only once a prompt of that length has been served."""

    def finish_trial(self, server: TrialServer, settings: Settings, measurements: Sequence[Measurement]) -> Measured:
        """Serve a prompt of the full context. One that misses a latency limit is shortened, and served again."""
        length, tidy = server.context, self.problem.tidy
        if not server.shape.length or server.capacity < length * self.objective.streams:
            length = self._fitted_length(server)
            settings = settings and tidy(settings | {knobs.LENGTH: length})
        proof = server.fill_context(length)
        for _ in range(_MOST_CUTS if settings else 0):
            excess = max(
                (s.observed_ms([proof]) / s.limit_ms for s in self.objective.slos if s.metric != "tpot"), default=0
            )
            if excess <= 1 or (shorter := int(0.9 * length / excess) // 16 * 16) < server.workload.longest:
                break
            settings, length = tidy(settings | {knobs.LENGTH: shorter}), shorter
            proof = server.fill_context(length)
        return Measured(settings, Outcome(measurements=measurements, proof=proof, context=length))


class RisingLoad(FixedLoad):
    """The method for a capacity, which probes at higher and lower loads for the highest that keeps the limits."""

    def planned_workload(self, workload: Workload, trials: Sequence[Trial]) -> Workload:
        problem = self.problem

        def in_flight(trial: Trial) -> float:
            seen, shape = trial.measurements[0], problem.deployment.shape(trial.settings)
            return (
                seen.requests_per_second
                * seen.e2e_ms.mean
                / 1000
                * shape.replicas
                / seen.servers
                / problem.load_share(shape)
            )

        most = max((in_flight(trial) for trial in trials if trial.score), default=0)
        users = min(2 ** math.ceil(math.log2(max(_ROOM_TO_GROW * most, workload.concurrency))), MOST_CONCURRENCY)
        return workload.but(concurrency=users, requests=users)

    def measure(self, send: Send, task: Task) -> Measurement:
        search = self._search(task.workload, task.confirms)
        known = task.leader and task.leader.capacity
        first = task.workload.concurrency if search.kind == "users" else None
        start = max(known.value, known.estimate * (not known.value)) / task.stands_for if known else first
        to_beat = None if task.confirms or not task.leader else _highest_kept(task.leader)
        # Only the first probe is given up, which counts as a miss. The later ones' latencies steer the search.
        give_up_times = iter(
            [search.seconds_of(start, self._losing_seconds(to_beat, task.workload))] if to_beat and start else []
        )

        def probe(workload: Workload) -> Measurement:
            seen = send(workload, next(give_up_times, None) if workload.ramp else None)
            return seen.but(abandoned=False, stalled=True) if seen.abandoned else seen

        found = search.run(probe, start, must_keep_start=bool(to_beat), spare_seconds=task.spare_seconds)
        capacity = found.capacity
        if capacity and to_beat and found.abandoned:
            capacity = capacity.but(estimate=min(capacity.estimate, _most_of_loser(capacity.curve[0], to_beat)))
        return found.but(capacity=capacity and capacity.times(task.stands_for))

    def seconds_to_measure(self, like: Measurement, confirms: bool) -> float | None:
        """The time of the usual number of probes. A measurement's own time depends on where its search began."""
        if kept := _highest_kept(like):
            search = self._search(self.problem.workload, confirms)
            return _USUAL_PROBES * search.seconds_of(kept.load, kept.seconds_each)
        return None if like.abandoned else like.seconds

    def _losing_seconds(self, leader: Probe, workload: Workload) -> float:
        """The seconds of an average request beyond which a launch has clearly lost to the leader."""
        limits = {slo.metric: slo.limit_ms / 1000 for slo in self.objective.slos}
        by_parts = limits.get("ttft", math.inf) + limits.get("tpot", math.inf) * workload.mean_output
        allowed = min(limits.get("e2e", math.inf), by_parts)
        return _SLOWEST * leader.seconds_each if allowed == math.inf else _SLACK * max(allowed, leader.seconds_each)

    def _search(self, workload: Workload, confirms: bool) -> CapacitySearch:
        assert isinstance(self.objective, Capacity)
        return CapacitySearch(workload, self.objective.slos, self.objective.kind, confirms, self.objective.least_timed)


def _highest_kept(measurement: Measurement) -> Probe | None:
    return bracket(measurement.capacity.curve)[0] if measurement.capacity else None


def _most_of_loser(missed: Probe, leader: Probe) -> float:
    """The highest capacity that a launch may have after this miss. Latency leaps once a queue forms, so the tokens
    served count too.
    """
    served = missed.output_tokens_per_second * leader.load / max(leader.output_tokens_per_second, 1e-9)
    return max(served, missed.load / missed.ratio)
