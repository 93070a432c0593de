"""Long studies in worlds where a first guess or a profile misleads."""

import pytest

from benchmarks.simulation.scenarios import DENSE_8B, H100, V036, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", range(2))]

SCENARIO = Scenario(H100, 1, DENSE_8B, "--max-model-len 8192", (48, 512, 96, 48), defaults_win=True, release=V036)


def study(seed, gain, worker=SimulatedWorker, **fixed):
    """A study in a world where `gain` is a factor on the speed, and the `fixed` fields of a config do nothing else."""

    class Surprising(World):
        def seconds(self, config, capacity, load, limits=None):
            limits = limits or config
            usual = config._replace(seqs=limits.seqs, tokens=limits.tokens)._replace(**fixed)
            return super().seconds(usual, capacity, load) / gain(config, limits)

    return simulate_study(*pose(SCENARIO, seed), worker(Surprising(SCENARIO, seed), seed), 4 * 3600)


def test_a_kernel_is_found_though_the_profile_blames_the_host(seed):
    class Misprofiled(SimulatedWorker):
        def profile(self, load):
            return {family: seconds / 4 for family, seconds in super().profile(load).items()}

    state = study(seed, lambda config, _: 2 if config.linear == "marlin" else 1, Misprofiled)
    assert state.best.settings["linear-backend"] == "marlin"


def test_the_batch_is_halved_again_where_a_lower_one_lost_little(seed):
    state = study(seed, lambda _, limits: {16: 1.3, 32: 0.99}.get(limits.seqs, 1), seqs=64)
    assert state.problem.deployment.shape(state.best.settings).admitted == 16
