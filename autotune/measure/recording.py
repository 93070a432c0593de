"""A trace with the shape of a server's traffic, made from scrapes of its metrics."""

import itertools
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autotune.engine.traffic_metrics import Histogram, Scrape

_MOST_ROWS = 20_000
_LEAST_REUSE = 0.02
_PULL_TO_MIDDLE = 0.05
"""The weight that pulls each bucket's mean to its middle. It is weak, and decides only what the scrapes leave open."""


@dataclass
class Recording:
    first: Scrape
    last: Scrape
    context: int | None = None
    seconds: list[float] = field(default_factory=lambda: [0.0])
    finished: list[int] = field(default_factory=lambda: [0])
    """The number of requests that had ended at each time in `seconds`."""
    in_flight: list[float] = field(default_factory=list)
    prompts: list[Histogram] = field(default_factory=list)
    outputs: list[Histogram] = field(default_factory=list)
    """The output lengths that each scrape added, as `prompts` has the prompt lengths."""

    def add(self, scrape: Scrape, seconds: float) -> None:
        self.prompts.append(scrape.prompts.since(self.last.prompts))
        self.outputs.append(scrape.outputs.since(self.last.outputs))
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
        """The trace's rows. Very many are thinned out, and the time shrinks with them, so that the rate stays."""
        count, draw = min(self.requests, _MOST_ROWS), random.Random(0)
        prompts = draw.sample(_lengths(self.prompts, count, self.context), count)
        outputs = draw.sample(_lengths(self.outputs, count, self.context), count)
        # Paired at random, a long prompt may get a long answer, which no request can have had.
        outputs = [
            max(min(output, (self.context or 2**62) - prompt), 1)
            for prompt, output in zip(prompts, outputs, strict=True)
        ]
        spans = zip(itertools.pairwise(self.seconds), itertools.pairwise(self.finished), strict=True)
        ends = np.concatenate([np.linspace(*times, after - before, endpoint=False) for times, (before, after) in spans])
        times = ends[np.arange(count) * self.requests // count] * count / self.requests
        return [
            {"timestamp_s": round(float(at - times[0]), 3), "input_length": prompt, "output_length": output}
            | ({"prefix_tokens": round(self.reuse * prompt)} if self.reuse > _LEAST_REUSE else {})
            for at, prompt, output in zip(times, prompts, outputs, strict=True)
        ]


def _lengths(steps: list[Histogram], count: int, context: int | None) -> list[int]:
    """`count` lengths that follow the histograms, each the mean of its bucket.

    A histogram gives each bucket's count, and only the sum of all lengths. But each scrape adds another mix of
    buckets with another sum, and least squares finds the means from those.
    """
    bounds = sorted(steps[-1].at_most)
    counts = np.diff([[step.at_most.get(bound, 0) for bound in bounds] for step in steps], prepend=0)
    sums, totals = np.array([step.tokens for step in steps]), counts.sum(axis=0)
    low = np.array([1.0, *(bound + 1 for bound in bounds[:-1])])
    # vLLM's buckets rise by at most 2.5 times, and stop before the first that would exceed the context.
    high = np.maximum(np.minimum(bounds, context - 1 if context else 2.5 * low[-1]), low)
    # Lengths scatter in proportion to their bucket's width, so a scrape with wide buckets says less about narrow ones.
    width, middle = high - low + 1, (low + high) / 2
    weights = 1 / np.sqrt(np.maximum(counts @ width**2, 1))
    design = np.vstack([counts * width * weights[:, None], _PULL_TO_MIDDLE * np.eye(len(bounds))])
    wanted = np.concatenate([(sums - counts @ middle) * weights, np.zeros(len(bounds))])
    means = np.clip(middle + width * np.linalg.lstsq(design, wanted, rcond=None)[0], low, high)
    room = high - means if sums.sum() > totals @ means else means - low
    means += room * np.clip((sums.sum() - totals @ means) / max(totals @ room, 1e-9), -1, 1)
    if totals[-1] and not context:
        means[-1] += max(sums.sum() - totals @ means, 0) / totals[-1]
    ranks = (np.arange(count) + 0.5) * totals.sum() / count
    return [round(length) for length in means[np.minimum(np.searchsorted(totals.cumsum(), ranks), len(bounds) - 1)]]
