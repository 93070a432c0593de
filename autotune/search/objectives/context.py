"""`--objective context`: the longest max-model-len that serves. At equal lengths, speed decides."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from autotune.measure.measurement import Measurement
from autotune.measure.workload import Workload
from autotune.search.history import Outcome, Trial
from autotune.search.objective import Objective


class Context(Objective):
    option: ClassVar[str] = "context"
    scores_workload: ClassVar[bool] = False
    speed_label: ClassVar[str] = "speed at the same context"
    merit_label: ClassVar[str] = "context"
    decimals: ClassVar[int] = 0

    min_speed: float = 0.5
    """The share of the baseline's single-stream speed that must be kept."""

    @property
    def unit(self) -> str:
        return "tokens"

    @property
    def goal(self) -> str:
        return f"the longest context for {self.streams} at a time, keeping {self.min_speed:.0%} of the speed"

    @classmethod
    def fields_from(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"min_speed": options["min_speed"], "streams": options["concurrency"] or 1}

    def workload_for(self, asked: Workload, options: Mapping[str, Any], notices: list[str]) -> Workload:
        if any(options[name] for name in ("workload", "turns", "prompt_tokens", "output_tokens", "requests", "rate")):
            notices.append(
                "--objective context sends prompts that fill the context, and times one short request. Of the "
                "workload's options, only --concurrency applies as given."
            )
        return asked.single_stream().but(adjustable=())

    def speed(self, measurement: Measurement) -> float:
        return measurement.stream_speed

    def score_of_served(self, outcome: Outcome, gpus: int) -> float | None:
        return outcome.context

    def merit(self, trial: Trial) -> float:
        return math.log(trial.context or 1)

    def context_floor(self, reference: Outcome | None) -> int:
        return self.min_context or 0

    def timed(self, outcome: Outcome) -> Sequence[Measurement]:
        return [outcome.proof] if outcome.proof else outcome.measurements

    def limit_ratios(self, outcome: Outcome, reference: Outcome | None) -> dict[str, float]:
        ratios = super().limit_ratios(outcome, reference)
        if reference and self.min_speed:
            ratios["speed"] = self.min_speed / self.speed_ratio(outcome.measurements, reference.measurements)
        return ratios
