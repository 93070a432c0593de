"""`--objective capacity`: the most users within the --slo limits. It can count requests a second instead."""

from collections.abc import Mapping
from typing import Any, ClassVar

from autotune.errors import InputError
from autotune.measure.capacity import Kind
from autotune.measure.measurement import Measurement
from autotune.measure.workload import Workload
from autotune.search.history import Outcome
from autotune.search.objective import Objective

_FIRST_USERS = 8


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
        requests = max(users, len(asked.rows) * (not asked.converses))
        adjustable = tuple(part for part in asked.adjustable if part != "requests")
        return asked.but(concurrency=users, requests=requests, rate=None, replays=False, adjustable=adjustable)

    def speed(self, measurement: Measurement) -> float:
        return max(measurement.capacity.estimate if measurement.capacity else 0, 1e-6)

    def score_of_served(self, outcome: Outcome, gpus: int) -> float | None:
        """Every boot has kept the limits at this load or a higher one. Where none does, it is a fraction."""
        loads = [m.capacity.value or min(m.capacity.estimate, 0.49) for m in outcome.measurements if m.capacity]
        return min(loads, default=None)

    def limit_ratios(self, outcome: Outcome, reference: Outcome | None) -> dict[str, float]:
        ratios = super().limit_ratios(outcome, reference)
        grows = any(measurement.queue_growth for measurement in outcome.measurements)
        return ratios | ({"a steady queue": 1.1} if grows else {})
