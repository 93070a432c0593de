"""The knobs that relieve the host, where the GPU waits for it."""

import pytest

from autotune.engine.knobs import spec_of
from autotune.study.setup.after import with_earlier
from benchmarks.simulation.scenarios import DENSE_8B, H100, V036, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

FLAGS = "--max-model-len 8192 --max-num-seqs 16"
BUSY_HOST = Scenario(H100, 1, DENSE_8B, FLAGS, (64, 32, 256, 64), defaults_win=True, release=V036)


def study(gain, seed, after=None, **noise):
    """A study in which `stream-interval` brings this gain, and the other knobs of the host nothing."""

    class Waiting(SimulatedWorker):
        def boot(self, order):
            booted = super().boot(order)
            self._luck /= gain if order.launch.args.get("stream-interval") == 4 else 1
            return booted

        def profile(self, load):
            return {family: seconds / 2 for family, seconds in super().profile(load).items()}

    definition, problem = pose(BUSY_HOST, seed)
    problem = with_earlier(problem, after, []) if after else problem
    return simulate_study(definition, problem, Waiting(World(BUSY_HOST, seed), seed, **noise), 3600)


def of_host(state):
    return [name for name in state.best.settings if spec_of(name).only_host]


@pytest.mark.parametrize("seed", range(2))
def test_none_is_exported_where_none_pays(seed):
    state = study(1, seed)
    assert state.best.settings and not of_host(state)


def test_the_one_that_pays_is_exported_alone_and_also_after_that_study():
    first = study(1.25, 0)
    assert of_host(first) == of_host(study(1.25, 1, after=first)) == ["stream-interval"]


@pytest.mark.parametrize("seed", range(2))
def test_one_that_brings_next_to_nothing_is_not_carried_into_later_boots(seed):
    state = study(1.01, seed, boot_noise=0, repeat_noise=0)
    assert sum("stream-interval" in boot.proposal.settings for boot in state.history.boots.values()) == 1
    assert not of_host(state)
