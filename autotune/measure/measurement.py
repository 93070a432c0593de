"""The outcome of running a workload once, and the messages that client processes exchange for it."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from autotune.measure.conversations import MEAN_PAUSE, Corpus
from autotune.measure.workload import Workload
from autotune.record import Record

_SURE = 3
"""The number of standard errors from which a rise counts."""
_LEAST_GROWTH, _LEAST_RISE = 0.03, 0.2
"""The least rise that counts, as a share of the time that has passed and as a share of the latency."""


class Share(Record):
    """One client process's part of a measurement."""

    url: str
    api_key: str
    model: str
    workload: Workload
    texts: list[list[int]]
    corpus: Corpus = Corpus()
    filling: bool = False
    """Whether to bring the agents' conversations so far into the cache, instead of sending the load."""
    seed: int
    index: int
    processes: int
    give_up_after: float | None
    patience: float


class Tally(BaseModel):
    ttft: list[float] = Field(default_factory=list)
    tpot: list[float] = Field(default_factory=list)
    e2e: list[float] = Field(default_factory=list)
    sent: list[float] = Field(default_factory=list)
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
        self.sent.append(sent)
        if output_tokens > choices:
            self.tpot.append((last - first) / (output_tokens / choices - 1))


class Latency(Record):
    """The mean and the percentiles of a latency, in milliseconds."""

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


class Probe(Record):
    """One point of a capacity curve."""

    load: float
    """Users, or requests a second."""
    ratio: float
    """The worst latency over its limit, which is above 1 where the load is too much."""
    queue_grows: bool = False
    requests: int
    requests_per_second: float
    output_tokens_per_second: float
    ttft_ms: Latency
    tpot_ms: Latency
    e2e_ms: Latency

    @property
    def kept(self) -> bool:
        return self.ratio <= 1

    @property
    def seconds_each(self) -> float:
        return self.e2e_ms.mean / 1000


class Capacity(Record):
    value: float
    """The highest load that kept the limits, or zero."""
    estimate: float
    """The load at which the curve crosses the limits."""
    low: float
    high: float | None
    """The bounds of the capacity, allowing for noise. Without `high`, no load was found to be too much."""
    curve: tuple[Probe, ...]
    limited_by: Literal["time", "client", "load", "server", "signal"] | None = None
    """Why the search ended before it had found the server's own limit, if it did."""

    def times(self, factor: float) -> "Capacity":
        """The capacity of so many such servers. The curve stays that of one."""
        scaled = {
            name: figure * factor for name in ("value", "estimate", "low", "high") if (figure := getattr(self, name))
        }
        return self.but(**scaled)


class Measurement(Record):
    seconds: float
    output_tokens_per_second: float
    """The throughput. That of an abandoned measurement is estimated from the chunks that had arrived."""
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
    built_kernels: bool = Field(default=False, exclude=True)
    """Whether the server stopped to build a kernel during this load."""

    queue_growth: float = 0
    """The seconds by which the latency rose for each second of a load with a ramp, where that was beyond chance."""
    servers: int = 1
    """The number of replicas that shared the load."""
    capacity: Capacity | None = None
    """The result of a search for the capacity, if this was the last load that it found to keep the limits."""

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

    def steady(self, tallies: Sequence[Tally], workload: Workload) -> "Measurement":
        """The figures of a load with a ramp, from its timed requests alone."""
        if self.abandoned or not (count := self.completed_requests):
            return self
        growth = _queue_growth(tallies) if workload.rate else 0
        # By Little's law; and a queue grows by what the server falls short of the rate.
        turns = count / workload.requests
        cycle = self.e2e_ms.mean / 1000 + MEAN_PAUSE * workload.pauses
        pace = workload.rate * turns / (1 + growth) if workload.rate else workload.in_flight / cycle
        return self.but(output_tokens_per_second=pace * self.output_tokens / count, queue_growth=growth)

    @property
    def requests_per_second(self) -> float:
        return self.output_tokens_per_second * self.completed_requests / max(self.output_tokens, 1)

    @property
    def stream_speed(self) -> float:
        """Tokens a second that one request sees once it has started."""
        return 1000 / self.tpot_ms.p50 if self.tpot_ms.p50 else self.output_tokens_per_second


def _queue_growth(tallies: Sequence[Tally]) -> float:
    """How fast the latency rises from the first third of the requests to the last. Zero if chance explains it."""
    timed = np.array(sorted(pair for tally in tallies for pair in zip(tally.sent, tally.e2e, strict=True)))
    if (third := len(timed) // 3) < 3:
        return 0
    early, late = timed[:third], timed[-third:]
    span, rise = late.mean(axis=0) - early.mean(axis=0)
    chance = _SURE * np.sqrt(np.diff(timed[:, 1]).var() / third)
    grows = span > 0 and rise > max(chance, _LEAST_GROWTH * span, _LEAST_RISE * early[:, 1].mean())
    return float(rise / span) if grows else 0
