"""`--objective latency`: the lowest mean time of a request."""

from typing import ClassVar, Literal

from autotune.measure.measurement import Measurement
from autotune.search.history import Outcome
from autotune.search.objective import Objective


class Latency(Objective):
    option: ClassVar[str] = "latency"
    direction: ClassVar[Literal["maximize", "minimize"]] = "minimize"
    least_requests: ClassVar[int] = 4
    score_label: ClassVar[str] = "Mean latency, ms"

    @property
    def unit(self) -> str:
        return "ms"

    @property
    def goal(self) -> str:
        return "the lowest mean latency"

    def speed(self, measurement: Measurement) -> float:
        """The requests that an abandoned measurement left unanswered took at least as long as it lasted."""
        return 1000 / max(measurement.e2e_ms.mean, measurement.seconds * 1000 * measurement.abandoned, 1e-6)

    def score_of_served(self, outcome: Outcome, gpus: int) -> float:
        return 1000 / self.mean_speed(outcome.measurements)

    def sentence(self, score: str, before: str) -> str:
        return f"A request takes {score} on average{f', against {before} ms before' * bool(before)}."
