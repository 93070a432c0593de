"""A capacity study measures each launch over several loads, and must still hand over its gain in time."""

import pytest

from autotune.measure.measurement import Latency, Measurement
from autotune.search.methods import Task, method_for
from benchmarks.simulation.scenarios import DENSE_8B, H100, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

TIGHT = Scenario(H100, 1, DENSE_8B, "--max-model-len 8192 --kv-cache-memory-bytes 6000000000", ())
TIGHT = TIGHT._replace(pins=("kv-cache-memory-bytes",))
OPTIONS = {"objective": "capacity", "prompt_tokens": 512, "output_tokens": 128}


@pytest.mark.parametrize("seed", range(3))
def test_a_quarter_of_an_hour_exports_the_gain_of_a_larger_cache(seed):
    posed = pose(TIGHT, seed, slo=["ttft_p95<=1s", "tpot_p95<=50ms"], **OPTIONS)
    state = simulate_study(*posed, SimulatedWorker(World(TIGHT, seed), seed), 900)
    assert state.best.number in state.history.confirmed() and state.progress.spent <= 990
    assert state.best.score > 1.3 * state.history.reference.score


def serving(most_users, seconds_each):
    """A server on which the users beyond `most_users` wait."""

    def send(workload, give_up_after=None):
        e2e = seconds_each * max(workload.concurrency / most_users, 1)
        seconds = e2e * (workload.ramp + workload.requests) / workload.concurrency
        return Measurement(
            seconds=min(seconds, give_up_after or seconds),
            abandoned=seconds > (give_up_after or seconds),
            output_tokens_per_second=128 * workload.concurrency / e2e,
            ttft_ms=Latency.of([e2e - 0.95 * seconds_each]),
            tpot_ms=Latency.of([0.95 * seconds_each / 128]),
            e2e_ms=Latency.of([e2e]),
        )

    return send


@pytest.mark.parametrize("slo", [["ttft_p95<=1s"], ["ttft_p95<=1s", "tpot_p95<=50ms"], ["e2e_p95<=7s"]], ids=" ".join)
def test_a_launch_that_loses_by_far_is_given_up_and_a_slower_one_with_more_room_is_not(slo):
    problem = pose(TIGHT, 0, slo=slo, **OPTIONS)[1]
    leader = method_for(problem).measure(serving(50, 2), Task(problem.workload))
    task = Task(problem.workload, leader=leader)
    loser, roomy = (method_for(problem).measure(send, task) for send in (serving(1, 2), serving(400, 6)))
    assert loser.abandoned and loser.seconds < 40 and loser.capacity.estimate <= 0.1 * leader.capacity.value
    assert not roomy.abandoned and roomy.capacity.value >= 400
