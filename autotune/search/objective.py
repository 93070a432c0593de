"""What a study maximises, and the limits that a winner must keep."""

import math
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Literal

from autotune.measure.measurement import Measurement
from autotune.measure.slo import Slo
from autotune.record import Record
from autotune.search.history import Outcome, Trial

# A length that vLLM fitted has no slack, and the room varies a little from boot to boot.
_CONTEXT_SLACK = 0.02
_EQUAL_CONTEXT = 0.0075


class Objective(Record):
    name: Literal["throughput", "context", "latency"] = "throughput"
    slos: tuple[Slo, ...] = ()
    per_gpu: bool = False
    min_context: int | None = None
    headroom: int = 0
    min_speed: float = 0.5
    """For `context`: the share of the baseline's single-stream speed to keep."""
    streams: int = 1
    """For `context`: how many requests of full length must fit at once."""

    @property
    def unit(self) -> str:
        per_gpu = "tok/s per GPU" if self.per_gpu else "tok/s"
        return {"throughput": per_gpu, "context": "tokens", "latency": "ms"}[self.name]

    def speed(self, measurement: Measurement, gpus: int) -> float:
        """More is better, for every objective."""
        if self.name == "context":
            return measurement.stream_speed
        if self.name == "latency":
            return 1000 / max(measurement.e2e_ms.mean, measurement.seconds * 1000 * measurement.abandoned, 1e-6)
        return max(measurement.output_tokens_per_second, 1e-6) / (gpus if self.per_gpu else 1)

    def mean_speed(self, measurements: Sequence[Measurement], gpus: int) -> float:
        return geometric_mean(self.speed(measurement, gpus) for measurement in measurements)

    def speed_ratio(self, ours: Sequence[Measurement], theirs: Sequence[Measurement]) -> float:
        """Of whole servers, whatever GPUs they have."""
        return self.mean_speed(ours, 1) / self.mean_speed(theirs, 1)

    def score(self, outcome: Outcome, gpus: int) -> float | None:
        if outcome.status in ("failed", "abandoned"):
            return None
        if self.name == "context":
            return outcome.context
        speed = self.mean_speed(outcome.measurements, gpus)
        return 1000 / speed if self.name == "latency" else speed

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        """By score alone. The search chooses its finalists with more care."""
        sign = -1 if self.name == "latency" else 1
        return max((t for t in trials if t.status == "complete"), key=lambda t: sign * (t.score or 0), default=None)

    def exact_ratio(self, trial: Trial, reference: Trial) -> float | None:
        """The gain, where it has no error: a length that has been served is a fact. At equal lengths, speed decides."""
        ratio = (trial.context or 1) / (reference.context or 1)
        return ratio if self.name == "context" and abs(math.log(ratio)) > _EQUAL_CONTEXT else None

    def context_floor(self, reference: Outcome | None) -> int:
        if self.min_context or self.name == "context" or reference is None:
            return self.min_context or 0
        return reference.context or 0

    def violations(self, outcome: Outcome, reference: Outcome | None) -> dict[str, float]:
        timed = [outcome.proof] if self.name == "context" and outcome.proof else outcome.measurements
        ratios = {str(slo): slo.observed_ms(timed) / slo.limit_ms for slo in self.slos}
        if outcome.context and (floor := self.context_floor(reference)):
            ratios["context"] = floor / outcome.context
        if self.name == "context" and reference and self.min_speed:
            ratios["speed"] = self.min_speed / self.speed_ratio(outcome.measurements, reference.measurements)
        free = [m.free_bytes for m in (*outcome.measurements, outcome.proof) if m and m.free_bytes is not None]
        if self.headroom and free:
            ratios["headroom"] = self.headroom / max(min(free), self.headroom / 3)
        return {name: math.log(max(ratio, 1e-3)) for name, ratio in ratios.items()}

    def usable_length(self, capacity: float, longest: int) -> int:
        """The context to ask for, given the cache's tokens and the most that the model allows."""
        room = capacity / self.streams * (1 - _CONTEXT_SLACK)
        if room >= longest:
            return longest
        step = 256 if room > 16_384 else 16
        return max(int(room // step * step), 0)
