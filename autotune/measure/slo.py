"""Latency limits, such as `ttft_p95<=2s`."""

import re
import statistics
from collections.abc import Sequence

from autotune.measure.measurement import Measurement, Probe
from autotune.record import Record
from autotune.units import parse_seconds


class Slo(Record):
    metric: str
    statistic: str
    limit_ms: float

    @classmethod
    def parse(cls, text: str) -> "Slo":
        match = re.fullmatch(r"(ttft|tpot|e2e)[_-](mean|p50|p90|p95|p99)\s*<=?\s*(.+)", text.strip().lower())
        if not match or not parse_seconds(match[3]):
            raise ValueError(
                f"{text!r} is not a limit; write it as ttft_p95<=2s, with ttft, tpot or e2e, "
                "and mean, p50, p90, p95 or p99"
            )
        return cls(metric=match[1], statistic=match[2], limit_ms=parse_seconds(match[3]) * 1000)

    def observed_ms(self, measurements: Sequence[Measurement]) -> float:
        return statistics.median(map(self.of, measurements))

    def of(self, load: Measurement | Probe) -> float:
        return float(getattr(getattr(load, f"{self.metric}_ms"), self.statistic))

    @property
    def least_requests(self) -> int:
        return requests_for_percentile(self.statistic)

    def __str__(self) -> str:
        return f"{self.metric}_{self.statistic}<={self.limit_ms:g}ms"


def requests_for_percentile(statistic: str) -> int:
    """The fewest requests of which one lies beyond the percentile, and four for a mean or a median."""
    return 4 if statistic in ("mean", "p50") else round(100 / (100 - int(statistic[1:])))
