"""A simulated GPU on which all settings are equally fast, but for one kernel with a known gain."""

from autotune.engine.facts import Facts
from benchmarks.simulation.scenarios import SCENARIOS, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

SPACE = {
    "linear-backend": ["auto", "marlin", "humming"],
    "attention-backend": ["auto", "TRITON_ATTN"],
    "max-num-seqs": [64, 128, 256],
}


class FlatWorld(World):
    def __init__(self, scenario, seed, gain):
        super().__init__(scenario, seed)
        self._gain, self._fast = gain, SPACE["linear-backend"][1 + seed % 2]

    def boot(self, config):
        return Facts(weights_gib=9, kv_cache_tokens=500_000, max_model_len=config.length), None

    def is_garbage(self, config):
        return False

    def seconds(self, config, capacity, load, limits=None):
        return 4 / (self._gain if config.linear == self._fast else 1)


def claims_gain(seed, gain):
    """With a true gain, only the setting that has it counts."""
    scenario = SCENARIOS["tight cache"]
    world = FlatWorld(scenario, seed, gain)
    worker = SimulatedWorker(world, seed, repeat_noise=0.05, boot_noise=0.02)
    state = simulate_study(*pose(scenario, seed, tune=SPACE), worker, budget=3600)
    proved = state.progress.verdict.status == "proved"
    return proved and (gain == 1 or state.best.settings.get("linear-backend") == world._fast)
