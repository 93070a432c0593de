"""When the requests of a workload with a rate are sent."""

import functools
import itertools
import math
import random
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from autotune.measure.workload import Workload

_SHARES = (0.01, 0.05, 0.1, 0.5)
"""The quantiles at which bursts are compared, of the time that a number of requests take to arrive."""
_GAPS_DRAWN = 400_000
"""The total number of gaps in all candidate runs, which bounds the time that choosing one takes."""


def send_times(workload: Workload) -> Iterator[float]:
    """The send times in seconds from the start: the trace's own, or a Poisson process, the same for every trial."""
    if workload.replays:
        return ((row.at or 0) - (workload.rows[0].at or 0) for row in workload.rows)
    rate, draw = workload.rate or 1, random.Random(0)
    if not workload.ramp:
        return itertools.accumulate((draw.expovariate(rate) for _ in itertools.count()), initial=0.0)
    # The ramp is the end of the same cycle, so the timed requests meet the queue that a long run would have.
    gaps = np.roll(typical_gaps(workload.requests) / rate, workload.ramp)
    return itertools.accumulate(itertools.cycle(gaps.tolist()), initial=0.0)


@functools.lru_cache(maxsize=16)
def typical_gaps(count: int) -> NDArray[np.float64]:
    """The gaps of a short Poisson run with a mean of exactly one, and with bursts like those of a long run.

    A few bursts decide a high percentile, and most short runs have too few or too many. So the best of many is taken.
    """
    runs = np.random.default_rng(0).exponential(size=(max(_GAPS_DRAWN // count, 1), count))
    runs /= runs.mean(axis=1, keepdims=True)
    times, misfit = np.cumsum(np.tile(runs, 2), axis=1), np.zeros(len(runs))
    # A run holds too few bursts of more than a third of its requests to tell how typical they are.
    for size in sorted({round(2 ** (step / 2)) for step in range(int(2 * math.log2(max(count / 3, 1))) + 1)}):
        seen = np.quantile(times[:, size : size + count] - times[:, :count], _SHARES, axis=1)
        misfit += ((seen.T - [_gamma_quantile(size, share) for share in _SHARES]) ** 2).sum(axis=1) / size
    return np.array(runs[misfit.argmin()])


def _gamma_quantile(size: int, share: float) -> float:
    """The time within which this share of all bursts of this size arrive, by Wilson and Hilferty's formula."""
    return size * (1 - 1 / (9 * size) + NormalDist().inv_cdf(share) / (3 * math.sqrt(size))) ** 3
