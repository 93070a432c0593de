"""`--objective capacity`: the most users, or requests a second, that the machine serves within the latency limits."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from autotune.engine.deployment import Shape
from autotune.errors import InputError
from autotune.measure.capacity import CapacitySearch, Kind, bracket
from autotune.measure.measurement import Measurement, Probe
from autotune.measure.workload import MOST_CONCURRENCY, Workload
from autotune.search.history import Outcome, Trial
from autotune.search.objective import Objective, Send, Task

if TYPE_CHECKING:
    from autotune.search.problem import Problem

_FIRST_USERS = 8
_ROOM_TO_GROW = 2.5
"""The search plans for so many times the requests that the best trial had in flight."""
_USUAL_PROBES = 3
"""A search that starts near the capacity takes so many."""
_SLACK, _SLOWEST = 1.5, 4
"""A first probe is given up at `_SLACK` times what the limits allow, or at `_SLOWEST` times the leader's."""


class Capacity(Objective):
    option: ClassVar[str] = "capacity"
    speed_label: ClassVar[str] = "capacity"
    score_label: ClassVar[str] = "Capacity"
    chooses_load: ClassVar[bool] = True

    kind: Kind = "users"
    least_timed: int = 0

    @property
    def unit(self) -> str:
        return "users" if self.kind == "users" else "requests a second"

    @property
    def goal(self) -> str:
        return f"the most {self.unit} within the limits"

    @property
    def compares_layouts(self) -> bool:
        return True

    def figure(self, score: float) -> str:
        return f"{score:,.0f}" if self.kind == "users" else f"{score:,.3g}" if score < 100 else f"{score:,.0f}"

    def sentence(self, score: str, before: str) -> str:
        limits = " and ".join(map(str, self.slos))
        return f"This machine serves {score} within {limits}" + (f", up from {before}." if before else ".")

    @classmethod
    def fields_from(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        if not options["slo"]:
            raise InputError("--objective capacity needs the limits to keep. Add one, as in --slo 'ttft_p95<=2s'.")
        kind = options["capacity"] or ("rate" if options["rate"] else "users")
        return {"kind": kind, "least_timed": options["requests"] or 0}

    def workload_for(self, asked: Workload, options: Mapping[str, Any], notices: list[str]) -> Workload:
        if options["concurrency"] or options["rate"] or asked.replays:
            notices.append("--objective capacity finds the load itself, and takes only the lengths of the workload.")
        users = options["concurrency"] or min(asked.concurrency, _FIRST_USERS)
        # A file keeps enough of its requests that a long probe does not go round a few of them.
        requests = max(users, len(asked.rows))
        adjustable = tuple(part for part in asked.adjustable if part != "requests")
        return asked.but(concurrency=users, requests=requests, rate=None, replays=False, adjustable=adjustable)

    def planned_workload(self, workload: Workload, problem: "Problem", trials: Sequence[Trial]) -> Workload:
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
        search = CapacitySearch(task.workload, self.slos, self.kind, task.confirms, self.least_timed)
        known = task.leader and task.leader.capacity
        first = task.workload.concurrency if self.kind == "users" else None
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

    def seconds_to_measure(self, workload: Workload, like: Measurement, confirms: bool) -> float | None:
        """A measurement's own time says more of how far from its start the capacity lay."""
        if kept := _highest_kept(like):
            search = CapacitySearch(workload, self.slos, self.kind, confirms, self.least_timed)
            return _USUAL_PROBES * search.seconds_of(kept.load, kept.seconds_each)
        return None if like.abandoned else like.seconds

    def _losing_seconds(self, leader: Probe, workload: Workload) -> float:
        """A launch whose average request takes so long has lost."""
        limits = {slo.metric: slo.limit_ms / 1000 for slo in self.slos}
        by_parts = limits.get("ttft", math.inf) + limits.get("tpot", math.inf) * workload.mean_output
        allowed = min(limits.get("e2e", math.inf), by_parts)
        return _SLOWEST * leader.seconds_each if allowed == math.inf else _SLACK * max(allowed, leader.seconds_each)

    def speed(self, measurement: Measurement) -> float:
        return max(measurement.capacity.estimate if measurement.capacity else 0, 1e-6)

    def layout_gain(self, shape: Shape) -> float:
        return math.log(shape.engines)

    def score_of_served(self, outcome: Outcome, gpus: int) -> float | None:
        """Every boot has kept the limits at this load or a higher one. Where none does, it is a fraction."""
        loads = [m.capacity.value or min(m.capacity.estimate, 0.49) for m in outcome.measurements if m.capacity]
        return min(loads, default=None)

    def limit_ratios(self, outcome: Outcome, reference: Outcome | None) -> dict[str, float]:
        ratios = super().limit_ratios(outcome, reference)
        grows = any(measurement.queue_growth for measurement in outcome.measurements)
        return ratios | ({"a steady queue": 1.1} if grows else {})


def _highest_kept(measurement: Measurement) -> Probe | None:
    return bracket(measurement.capacity.curve)[0] if measurement.capacity else None


def _most_of_loser(missed: Probe, leader: Probe) -> float:
    """A latency leaps once a queue forms, so the tokens served tell better whether a launch lost by far."""
    served = missed.output_tokens_per_second * leader.load / max(leader.output_tokens_per_second, 1e-9)
    return max(served, missed.load / missed.ratio)
