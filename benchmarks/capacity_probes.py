"""The probes that `bench --capacity` takes, and its error, against queueing models of a server. All is simulated."""

import functools
import heapq
import itertools
import math
import random
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple

from autotune.measure.arrivals import send_times
from autotune.measure.capacity import CapacitySearch
from autotune.measure.measurement import Measurement, Tally
from autotune.measure.slo import Slo
from autotune.measure.workload import Span, Workload

OUTPUT, SERVERS = 100, 100
WORKLOAD = Workload(prompt_tokens=Span(100, 100), output_tokens=Span(OUTPUT, OUTPUT), concurrency=1, requests=1)


def plain_poisson(workload):
    """The true capacity is found with arrivals that owe nothing to the product's."""
    draw = random.Random(1)
    return itertools.accumulate((draw.expovariate(workload.rate) for _ in itertools.count()), initial=0.0)


class QueueingServer:
    """It runs up to `batch` requests, each the slower the more run beside it. The others wait."""

    def __init__(self, seed):
        self._draw = draw = random.Random(seed)
        self.batch, self._alone = round(2 ** draw.uniform(2, 9)), draw.uniform(0.5, 4)
        self._half = self.batch * 2 ** draw.uniform(-2, 2)
        fullest = self._seconds(self.batch)
        limits = [
            f"ttft_p95<={fullest * draw.uniform(0.15, 0.8):.3f}s",
            f"tpot_p95<={draw.uniform(1.3, 4) * self._alone / OUTPUT * 1000:.2f}ms",
        ]
        self.slos, self.noise, self.probes = list(map(Slo.parse, limits)), draw.uniform(0.01, 0.03), 0

    def send(self, workload, noisy=True, times=send_times):
        self.probes += bool(workload.ramp and noisy)
        luck, tally, running = self._draw.lognormvariate(0, self.noise * noisy), Tally(), []
        count, scatter = workload.ramp + workload.requests, random.Random(0)
        # Users who began together soon drift apart.
        users = [
            self._seconds(min(workload.concurrency, self.batch)) * n / self.batch for n in range(workload.concurrency)
        ]
        arrivals, last_start = workload.rate and times(workload), 0
        for number in range(count):
            sent = next(arrivals) if workload.rate else heapq.heappop(users)
            start = max(sent, last_start)
            while running and (running[0] <= start or len(running) >= self.batch):
                start = max(start, heapq.heappop(running))
            beside = len(running) + 1 if workload.rate else min(workload.concurrency, self.batch)
            seconds = self._seconds(beside) * luck * scatter.lognormvariate(0, 0.01)
            heapq.heappush(running, start + seconds)
            heapq.heappush(users, start + seconds)
            last_start = start
            if number >= workload.ramp:
                tally.add(100, OUTPUT, sent, start + seconds * 0.02, start + seconds)
        tally.ended = max(running)
        measurement = Measurement.of([tally], 0)
        return measurement.steady([tally], workload) if workload.ramp else measurement

    def capacity(self, search):
        """By bisection, without noise, on runs that are many times longer than a probe."""

        def keeps(load):
            workload = search.steady(load, self._seconds(self.batch))
            requests = max(20_000, 100 * self.batch) if workload.rate else 4 * workload.requests
            long = workload.but(ramp=workload.ramp * 2, requests=requests)
            return search.probe(load, self.send(long, noisy=False, times=plain_poisson)).kept

        low, high = (1, 4 * self.batch) if search.kind == "users" else (0.01, 2 * self.batch / self._alone)
        while high / low > 1.005 and (search.kind == "rate" or high - low > 1):
            middle = (low + high) // 2 if search.kind == "users" else math.sqrt(low * high)
            low, high = (middle, high) if keeps(middle) else (low, middle)
        return low

    def _seconds(self, running):
        return self._alone * (1 + (running - 1) / self._half)


class Outcome(NamedTuple):
    probes: int
    error: float
    """It is a share of the true capacity."""
    close: bool
    """The error is within 5% or one user."""
    covered: bool
    """The stated range holds the true capacity."""


def trial(kind, seed):
    server = QueueingServer(seed)
    search = CapacitySearch(WORKLOAD, server.slos, kind, thorough=True, long_seconds=120)
    found, truth = search.run(server.send, None).capacity, server.capacity(search)
    close = abs(found.value - truth) <= max(0.05 * truth, kind == "users")
    return Outcome(server.probes, found.value / truth - 1, close, found.low <= truth <= (found.high or math.inf))


def main():
    print("Simulated.\n")
    print("| Capacity in | Median probes | Median error | Worst | Within 5% or one user | Within the stated range |")
    print("|---" * 6 + "|")
    for kind in ("users", "rate"):
        with ProcessPoolExecutor() as processes:
            outcomes = processes.map(functools.partial(trial, kind), range(1000, 1000 + SERVERS))
            probes, errors, close, covered = zip(*outcomes, strict=True)
        shares = f"{median(map(abs, errors)):.1%} | {max(errors, key=abs):+.0%}"
        print(f"| {kind} | {median(probes):g} | {shares} | {sum(close)} of {SERVERS} | {sum(covered)} of {SERVERS} |")


if __name__ == "__main__":
    main()
