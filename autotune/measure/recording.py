"""A trace with the shape of a server's traffic, made from scrapes of its metrics."""

import itertools
import math
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autotune.engine.traffic_metrics import Histogram, Scrape

_MOST_ROWS = 20_000
_LEAST_REUSE = 0.02


@dataclass
class Recording:
    first: Scrape
    last: Scrape
    seconds: list[float] = field(default_factory=lambda: [0.0])
    finished: list[int] = field(default_factory=lambda: [0])
    """So many requests had ended at each of those times."""
    in_flight: list[float] = field(default_factory=list)

    def add(self, scrape: Scrape, seconds: float) -> None:
        self.last = scrape
        self.seconds.append(seconds)
        self.finished.append(scrape.prompts.count - self.first.prompts.count)
        self.in_flight.append(scrape.in_flight)

    @property
    def requests(self) -> int:
        return self.finished[-1]

    @property
    def concurrency(self) -> int:
        """The requests in flight, as the average request met them."""
        return max(round(sum(count**2 for count in self.in_flight) / (sum(self.in_flight) or 1)), 1)

    @property
    def reuse(self) -> float:
        """The share of the prompts' tokens that the prefix cache held."""
        queries = self.last.prefix_queries - self.first.prefix_queries
        return (self.last.prefix_hits - self.first.prefix_hits) / queries if queries > 0 else 0

    def rows(self) -> list[dict[str, Any]]:
        """Very many requests are thinned out, and the time shrinks with them, so that the rate stays."""
        count, draw = min(self.requests, _MOST_ROWS), random.Random(0)
        prompts = draw.sample(_lengths(self.last.prompts.since(self.first.prompts), count), count)
        outputs = draw.sample(_lengths(self.last.outputs.since(self.first.outputs), count), count)
        spans = zip(itertools.pairwise(self.seconds), itertools.pairwise(self.finished), strict=True)
        ends = np.concatenate([np.linspace(*times, after - before, endpoint=False) for times, (before, after) in spans])
        times = ends[np.arange(count) * self.requests // count] * count / self.requests
        return [
            {"timestamp_s": round(float(at - times[0]), 3), "input_length": prompt, "output_length": output}
            | ({"prefix_tokens": round(self.reuse * prompt)} if self.reuse > _LEAST_REUSE else {})
            for at, prompt, output in zip(times, prompts, outputs, strict=True)
        ]


def _lengths(histogram: Histogram, count: int) -> list[int]:
    """Each length lies equally far up its bucket, just so far that their mean is the true one."""
    bounds = sorted(histogram.at_most)
    lows = [1.0, *(bound + 1 for bound in bounds[:-1])]
    highs = [bound if bound < math.inf else max(histogram.tokens, lows[-1]) for bound in bounds]
    ranks = (np.arange(count) + 0.5) * histogram.count / count
    at = np.minimum(np.searchsorted([histogram.at_most[bound] for bound in bounds], ranks), len(bounds) - 1)
    low, high = np.take(lows, at), np.take(highs, at)
    mean = histogram.tokens / max(histogram.count, 1)
    share = np.clip((mean - low.mean()) / max((high - low).mean(), 1e-9), 0, 1)
    return [max(round(length), 1) for length in low + share * (high - low)]
