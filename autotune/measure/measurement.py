"""The outcome of running a workload once, and the messages that client processes exchange for it."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

from autotune.measure.workload import Workload
from autotune.record import Record


class Share(Record):
    """One client process's part of a measurement."""

    url: str
    api_key: str
    model: str
    workload: Workload
    texts: list[list[int]]
    seed: int
    index: int
    processes: int
    give_up_after: float | None
    patience: float


class Tally(BaseModel):
    ttft: list[float] = Field(default_factory=list)
    tpot: list[float] = Field(default_factory=list)
    e2e: list[float] = Field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    chunks: int = 0
    failed: int = 0
    error: str = ""
    ended: float = 0
    cpu_seconds: float = 0
    abandoned: bool = False
    stalled: bool = False

    def add(
        self, prompt_tokens: int, output_tokens: int, sent: float, first: float, last: float, choices: int = 1
    ) -> None:
        self.prompt_tokens += prompt_tokens
        self.output_tokens += output_tokens
        self.ttft.append(first - sent)
        self.e2e.append(last - sent)
        if output_tokens > choices:
            self.tpot.append((last - first) / (output_tokens / choices - 1))


class Latency(Record):
    """Milliseconds."""

    mean: float = 0
    p50: float = 0
    p90: float = 0
    p95: float = 0
    p99: float = 0

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency":
        if not seconds:
            return cls()
        p50, p90, p95, p99 = np.percentile(seconds, [50, 90, 95, 99]) * 1000
        return cls(mean=float(np.mean(seconds)) * 1000, p50=p50, p90=p90, p95=p95, p99=p99)


class Measurement(Record):
    seconds: float
    output_tokens_per_second: float
    """For an abandoned measurement, this is an estimate from the chunks that had arrived."""
    ttft_ms: Latency = Latency()
    tpot_ms: Latency = Latency()
    e2e_ms: Latency = Latency()
    completed_requests: int = 0
    failed_requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str = ""
    abandoned: bool = False
    stalled: bool = False

    client_processes: int = 1
    client_cpu: float = 0
    """The share of one core that the busiest client process used."""
    preemptions: int = 0
    prefix_hit_rate: float = 0
    peak_running: int = 0
    peak_waiting: int = 0
    peak_cache_use: float = 0
    accepted_drafts: tuple[float, ...] = ()
    """For each position of a draft, the tokens that were accepted there in an average step."""

    tokens_per_joule: float | None = None
    free_bytes: int | None = None
    """The least GPU memory that was free."""
    clock_mhz: int | None = None
    throttled: bool = False
    gpu_processes: int = 0

    @classmethod
    def of(cls, tallies: Sequence[Tally], start: float) -> "Measurement":
        seconds = max(max(tally.ended for tally in tallies) - start, 1e-6)
        abandoned = any(tally.abandoned for tally in tallies)
        output_tokens = sum(tally.output_tokens for tally in tallies)
        counted = max(output_tokens, sum(tally.chunks for tally in tallies)) if abandoned else output_tokens
        return cls(
            seconds=seconds,
            output_tokens_per_second=counted / seconds,
            ttft_ms=Latency.of([value for tally in tallies for value in tally.ttft]),
            tpot_ms=Latency.of([value for tally in tallies for value in tally.tpot]),
            e2e_ms=Latency.of([value for tally in tallies for value in tally.e2e]),
            completed_requests=sum(len(tally.e2e) for tally in tallies),
            failed_requests=sum(tally.failed for tally in tallies),
            prompt_tokens=sum(tally.prompt_tokens for tally in tallies),
            output_tokens=output_tokens,
            error=next((tally.error for tally in tallies if tally.error), ""),
            abandoned=abandoned,
            stalled=any(tally.stalled for tally in tallies),
            client_processes=len(tallies),
            client_cpu=max(tally.cpu_seconds for tally in tallies) / seconds,
        )

    @property
    def stream_speed(self) -> float:
        """Tokens a second that one request sees once it has started."""
        return 1000 / self.tpot_ms.p50 if self.tpot_ms.p50 else self.output_tokens_per_second
