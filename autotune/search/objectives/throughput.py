"""`--objective throughput`: the most output tokens a second."""

from collections.abc import Mapping
from typing import Any, ClassVar

from autotune.measure.measurement import Measurement
from autotune.measure.workload import Workload
from autotune.search.objective import Objective


class Throughput(Objective):
    option: ClassVar[str] = "throughput"

    per_gpu: bool = False

    @property
    def unit(self) -> str:
        return "tok/s" + " per GPU" * self.per_gpu

    @property
    def goal(self) -> str:
        return "the most output tokens a second" + " per GPU" * self.per_gpu

    @property
    def compares_layouts(self) -> bool:
        return self.per_gpu

    def at_equal_load(self) -> Objective:
        return self.but(per_gpu=False)

    @classmethod
    def fields_from(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"per_gpu": options["per_gpu"]}

    def workload_for(self, asked: Workload, options: Mapping[str, Any], notices: list[str]) -> Workload:
        if asked.replays:
            notices.append(
                f"At the file's own times every setting that keeps up has the same throughput, so its requests "
                f"are sent at a concurrency of {asked.concurrency} instead. --objective latency replays the times."
            )
            return asked.closed_loop()
        if asked.rate:
            notices.append(
                "At a fixed --rate, every setting that keeps up has the same throughput. Try --objective latency."
            )
        return asked

    def speed(self, measurement: Measurement) -> float:
        return max(measurement.output_tokens_per_second / (measurement.servers if self.per_gpu else 1), 1e-6)

    def gpus_charged(self, gpus: int) -> int:
        return gpus if self.per_gpu else 1
