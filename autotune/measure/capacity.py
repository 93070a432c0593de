"""Finding the highest load under which a server keeps its latency limits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from autotune.measure.conversations import MEAN_PAUSE
from autotune.measure.load import BUSY_CLIENT
from autotune.measure.measurement import Capacity, Measurement, Probe
from autotune.measure.slo import Slo
from autotune.measure.workload import MOST_CONCURRENCY, Workload

Kind = Literal["users", "rate"]
Send = Callable[[Workload], Measurement]

_MOST_RATE, _MOST_PROBES = 2000, 16
_RESOLUTION = 1.05
_LEAST_STEP, _MOST_STEP = 1.1, 6.0
_NEAR_THE_LIMIT = 0.8
_NOISE = 1.05
"""The noise factor: a latency this close to its limit could fall on the other side in another run."""
_LEAST_SECONDS_AT_A_RATE, _ENOUGH_AT_A_RATE = 10, 2000
_FIRST_IN_FLIGHT, _LEAST_IN_FLIGHT = 8, 0.1
"""The expected requests in flight at which a search for a rate starts, and below which it gives up."""
_FAILED = 10.0
"""The ratio of latency to limit that stands for a load under which requests fail."""


@dataclass(frozen=True)
class CapacitySearch:
    workload: Workload
    slos: Sequence[Slo]
    kind: Kind
    thorough: bool
    """Whether the result is to be reported, and not only ranked. Several requests then lie beyond each percentile."""
    least_requests: int = 0
    long_seconds: float = 60
    """The duration of a thorough probe of a rate near the capacity. Shorter ones miss the rare, long queues."""

    def steady(self, load: float, seconds_each: float, long: bool = True) -> Workload:
        """The workload at this load, with a ramp that is not timed. A request is expected to take `seconds_each`."""
        least = max(self.least_requests, *(slo.least_requests * (3 if self.thorough else 1) for slo in self.slos))
        waves, workload = 3 if self.thorough else 2, self.workload.but(replays=False, adjustable=())
        if self.kind == "users":
            return workload.but(
                rate=None, concurrency=int(load), ramp=int(load), requests=max(waves * int(load), least)
            ).but(pauses=workload.converses, at_depth=workload.converses)
        seconds = max(2 * waves * seconds_each, waves / 2 * _LEAST_SECONDS_AT_A_RATE)
        seconds = max(seconds, min(self.long_seconds, _ENOUGH_AT_A_RATE / load) * (long and self.thorough))
        ramp = math.ceil(load * max(2 * seconds_each, seconds / 10))
        return workload.but(rate=load, ramp=ramp, requests=max(math.ceil(load * seconds), least))

    def probe(self, load: float, measurement: Measurement) -> Probe:
        ratio = max(slo.observed_ms([measurement]) / slo.limit_ms for slo in self.slos)
        if measurement.queue_growth:
            ratio = max(ratio, 1 + 3 * measurement.queue_growth)
        return Probe(
            load=load,
            ratio=_FAILED if measurement.failed_requests or measurement.stalled else max(ratio, 1e-3),
            queue_grows=bool(measurement.queue_growth),
            requests=measurement.completed_requests,
            requests_per_second=measurement.requests_per_second,
            **{
                name: getattr(measurement, name)
                for name in ("output_tokens_per_second", "ttft_ms", "tpot_ms", "e2e_ms")
            },
        )

    def seconds_alone(self, send: Send) -> float:
        """How long a request takes on an idle server. Only a rate needs to know."""
        alone = self.workload.but(rate=None, replays=False, concurrency=1, requests=2)
        return max(send(alone).e2e_ms.mean / 1000, 1e-3) if self.kind == "rate" else 0

    def seconds_of(self, load: float, seconds_each: float) -> float:
        """How long a probe takes, if a request takes `seconds_each`."""
        workload = self.steady(self._rounded(load), seconds_each)
        if workload.rate:
            return (workload.ramp + workload.requests) / workload.rate + seconds_each
        if workload.converses:
            return (workload.ramp + workload.requests) / workload.concurrency * (seconds_each + MEAN_PAUSE)
        turns = 1 + fmean([len(row.later_turns) for row in workload.rows] or [0])
        return (workload.ramp + workload.requests) / workload.concurrency * turns * seconds_each

    def run(
        self, send: Send, start: float | None, must_keep_start: bool = False, spare_seconds: float = math.inf
    ) -> Measurement:
        """The measurement at the capacity. `send` gives an abandoned one when the time is up.

        With `must_keep_start`, a server that misses at `start` costs no second probe, and comes back as abandoned.
        Once a load is kept, no probe is begun that would end after `spare_seconds`.
        """
        seconds_each = self.seconds_alone(send)
        least = 1 if self.kind == "users" else _LEAST_IN_FLIGHT / seconds_each
        load: float | None = self._rounded(start or _FIRST_IN_FLIGHT / (seconds_each or 1))
        seen: dict[Probe, Measurement] = {}
        short, seconds = set[Probe](), 0.0
        for count in range(_MOST_PROBES):
            assert load
            # Far from the capacity a short probe tells enough, and a long one that overloads would not end.
            workload = self.steady(load, seconds_each, long=bool(start) or not all(probe.kept for probe in seen))
            measurement = send(workload)
            if measurement.abandoned:
                return self._result(seen, seconds, "time") if seen else measurement
            seen = {probe: earlier for probe, earlier in seen.items() if probe.load != load}
            seen[probe := self.probe(load, measurement)], seconds = measurement, seconds + measurement.seconds
            short |= {probe} if workload != self.steady(load, seconds_each) else set()
            if must_keep_start and not count and not probe.kept:
                return self._result(seen, seconds).but(abandoned=True)
            seconds_each = max(seconds_each, probe.kept * measurement.e2e_ms.mean / 1000)
            kept, missed = bracket(list(seen))
            again = next((end.load for end in (kept, missed) if end in short and end), None)
            if not (load := self._next_load(seen, least) or again):
                break
            # A first probe that lies far within the limits shows nothing of a gain, so another must follow.
            if kept and (count or kept.ratio > _NEAR_THE_LIMIT):
                next_seconds = self.seconds_of(load, kept.seconds_each * max(load / kept.load, 1))
                if seconds + next_seconds > spare_seconds:
                    return self._result(seen, seconds, "time")
        return self._result(seen, seconds)

    def _next_load(self, seen: dict[Probe, Measurement], least: float) -> float | None:
        kept, missed = bracket(curve := list(seen))
        if missed is None:
            assert kept
            most = MOST_CONCURRENCY if self.kind == "users" else _MOST_RATE
            # Each further step is longer, for a latency that hardly rises until the cache is full.
            hoped = min(kept.ratio**-1.2, self._room_in_cache(seen[kept]))
            step = min(max(hoped, _LEAST_STEP ** (2 ** (len(curve) - 1))), _MOST_STEP)
            return min(max(self._rounded(kept.load * step), self._after(kept.load)), most) if kept.load < most else None
        if kept is None:
            step = min(max(missed.ratio**0.5, _LEAST_STEP ** (2 ** (len(curve) - 1))), _MOST_STEP)
            lower = min(self._rounded(missed.load / step), missed.load - (self.kind == "users"))
            return max(lower, least) if missed.load > least else None
        lowest, highest = self._after(kept.load), self._rounded(missed.load / _RESOLUTION, math.ceil)
        if lowest >= missed.load:
            return None
        highest = min(highest, missed.load - (self.kind == "users"))
        # Just below the expected crossing, so that the next probe can close the bracket from above.
        aim = self._rounded(_crossing(curve, kept, missed) / _RESOLUTION**0.4)
        return min(max(aim, lowest), max(highest, lowest))

    def _room_in_cache(self, kept: Measurement) -> float:
        """The factor of the load at which the cache is full, and the queue behind it as long as the limits allow."""
        # A shared prefix takes the same room at any load.
        if not kept.peak_cache_use or self.workload.may_reuse:
            return math.inf
        wait_ms = min((slo.limit_ms for slo in self.slos if slo.metric != "tpot"), default=math.inf)
        return (1 + wait_ms / kept.e2e_ms.mean) / kept.peak_cache_use

    def _after(self, load: float) -> float:
        return max(math.floor(load * _RESOLUTION), load + 1) if self.kind == "users" else load * _RESOLUTION * 1.0001

    def _rounded(self, load: float, to_whole: Callable[[float], int] = round) -> float:
        return max(to_whole(load), 1) if self.kind == "users" else float(f"{load:.3g}")

    def _result(
        self, seen: dict[Probe, Measurement], seconds: float, limited_by: Literal["time"] | None = None
    ) -> Measurement:
        (kept, missed), curve = bracket(list(seen)), sorted(seen, key=lambda probe: probe.load)
        nearest = kept or missed
        assert nearest
        if kept and missed:
            estimate = _between(kept, missed, 1)
        else:
            estimate = nearest.load * (1 if kept else max(1 / nearest.ratio, 0.7 * (nearest.load > 1)))
        # Arrivals come in bursts, of which a run sees only so many. These are two standard errors of their count.
        chance = 1 + 2 * (self.kind == "rate") / math.sqrt(max(nearest.requests, 1))
        reason = "client" if missed and seen[missed].client_cpu >= BUSY_CLIENT else None if missed else "load"
        capacity = Capacity(
            value=kept.load if kept else 0,
            estimate=estimate,
            low=self._rounded(kept.load / _doubt(curve, kept) / chance, math.floor) if kept else 0,
            high=missed.load * _doubt(curve, missed) * chance if missed else None,
            curve=curve,
            limited_by=limited_by or reason,
        )
        return seen[nearest].but(capacity=capacity, seconds=seconds)


def bracket(curve: Sequence[Probe]) -> tuple[Probe | None, Probe | None]:
    """The probes at the highest load that kept the limits and at the lowest that missed them."""
    missed = min((probe for probe in curve if not probe.kept), key=lambda probe: probe.load, default=None)
    return max((probe for probe in curve if probe.kept), key=lambda probe: probe.load, default=None), missed


def _between(one: Probe, other: Probe, ratio: float) -> float:
    """The load at this ratio, on a straight line through the logarithms of the two."""
    share = math.log(ratio / one.ratio) / math.log(other.ratio / one.ratio)
    return float(one.load * (other.load / one.load) ** share)


def _doubt(curve: Sequence[Probe], probe: Probe) -> float:
    """The factor by which the load would have to move, for this probe's outcome to be beyond the noise."""
    lacking = math.log(_NOISE) - abs(math.log(probe.ratio))
    apart = [other for other in curve if abs(math.log(other.ratio / probe.ratio)) > math.log(_NOISE)]
    other = min(apart, key=lambda other: abs(math.log(other.load / probe.load)), default=None)
    slope = abs(math.log(other.ratio / probe.ratio) / math.log(other.load / probe.load)) if other else 1
    return math.exp(min(max(lacking, 0) / slope, 1))


def _crossing(curve: list[Probe], kept: Probe, missed: Probe) -> float:
    """The estimated load at which the latency reaches its limit, between `kept` and `missed`.

    Past a full cache or batch, the wait grows linearly with the load. Below that it is a smooth curve.
    """
    above = sorted((probe for probe in curve if missed.ratio < probe.ratio < _FAILED), key=lambda probe: probe.load)
    aim = _between(kept, missed, 1)
    if missed.queue_grows:
        aim = missed.requests_per_second / _RESOLUTION
    elif above:
        slope = (above[0].ratio - missed.ratio) / (above[0].load - missed.load)
        aim = max(aim, missed.load - (missed.ratio - 1) / slope)
    # A guess that keeps falling on the same side gives way to halving.
    stuck = len(curve) > 3 and len({probe.kept for probe in curve[-3:]}) == 1
    inside = kept.load < aim < missed.load
    return aim if inside and not stuck else math.sqrt(kept.load * missed.load)
