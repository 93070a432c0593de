import itertools

import numpy as np
import pytest

from autotune.measure.arrivals import send_times
from benchmarks.capacity_probes import WORKLOAD


def test_arrivals_have_the_rate_asked_for():
    assert next(itertools.islice(send_times(WORKLOAD.but(rate=50)), 5000, None)) == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize(("ramp", "requests"), [(1, 1), (7, 2), (5, 60), (300, 100)])
def test_the_timed_requests_after_a_ramp_come_at_exactly_the_rate(ramp, requests):
    workload = WORKLOAD.but(rate=4, ramp=ramp, requests=requests)
    times = list(itertools.islice(send_times(workload), ramp + requests + 1))
    assert times == sorted(times) and times[-1] - times[ramp] == pytest.approx(requests / 4)


@pytest.mark.parametrize("requests", [60, 97, 250])
@pytest.mark.parametrize("size", [3, 6, 12])
def test_a_short_run_has_the_bursts_of_a_long_one(requests, size):
    times = np.fromiter(send_times(WORKLOAD.but(rate=1, ramp=1, requests=requests)), float, requests + size)
    long_run = np.random.default_rng(1).gamma(size, size=100_000)
    short, long = (np.percentile(spans, 5) for spans in (times[size:] - times[:-size], long_run))
    assert short == pytest.approx(long, abs=0.3 * size**0.5)
