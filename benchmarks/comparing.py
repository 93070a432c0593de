"""How often `compare` is right, over simulated comparisons with the budget of 20 stressed boots."""

import argparse
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from autotune.cli.compare_command import EXIT_CODES
from autotune.comparison.run import confirm_pair
from autotune.comparison.sides import Pair, Side
from autotune.comparison.verdict import judge
from autotune.execution.pool import Pool, Slot
from autotune.study.setup.definition import Allowance
from autotune.study.state import Progress, State
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher
from benchmarks.simulation.scenarios import SCENARIOS, pose
from benchmarks.simulation.worker import SimulatedWorker
from benchmarks.simulation.world import World

BOOTS, TOLERANCE = 20, 0.03
SCENARIO = SCENARIOS["defaults are best"]


class SlowerWorld(World):
    def __init__(self, seed, speed):
        super().__init__(SCENARIO, seed)
        self._speed = speed

    def seconds(self, *load):
        return super().seconds(*load) / self._speed


def simulate(seed, speed, noise, budget):
    """B has this share of A's speed."""
    definition, problem = pose(SCENARIO, seed, tune={"max-num-seqs": [16]})
    workers = [
        SimulatedWorker(SlowerWorld(seed, own), f"{seed}-{name}", boot_noise=noise)
        for name, own in (("A", 1), ("B", speed))
    ]
    for worker in workers:
        worker.warm_caches(problem.deployment.launch.args)
    # Each boot imports vLLM anew, so that all take about as long and the budget holds no more than it says.
    problem, progress = problem.but(boot_each=True), Progress(allowance=Allowance(seconds=budget))
    pair = Pair(*(Side(name, name, State(definition, problem, progress)) for name in "AB"), TOLERANCE)
    pools = [Pool([Slot(w, problem.deployment.gpus[0])], clock=lambda: sum(w.now for w in workers)) for w in workers]
    confirm_pair(pair, [Store.create(None, side.state) for side in pair.to_boot], pools, [Watcher()] * 2)
    return pair


def one(seed, speed):
    """The noise, the exit code and the number of boots."""
    noise = random.Random(f"compare-{seed}").uniform(0.01, 0.08)
    timed = simulate(seed, 0.5, 0, 3600).a.boots[0].seconds
    pair = simulate(seed, speed, noise, BOOTS * timed)
    return noise, EXIT_CODES[judge(pair).status], len(pair.a.boots) + len(pair.b.boots)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=10_000, help="the rule was developed on seeds below this")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.comparisons)
    print(
        "Simulated.\n\n| B is | Noise | Comparisons | Exit 0 | Exit 1 | Exit 3 | Median boots | Most |\n"
        + "|---" * 8
        + "|"
    )
    with ProcessPoolExecutor() as processes:
        for label, speed in (("equal", 1), ("15% slower", 0.85)):
            runs = list(processes.map(one, seeds, [speed] * len(seeds), chunksize=20))
            for low, high in ((0.01, 0.08), (0.01, 0.02), (0.06, 0.08)):
                among = [run for run in runs if low <= run[0] <= high]
                codes, boots = Counter(run[1] for run in among), [run[2] for run in among]
                shares = (f"{codes[code] / len(among):.1%}" for code in (0, 1, 3))
                cells = [label, f"{low:.0%} to {high:.0%}", len(among), *shares, f"{median(boots):g}", max(boots)]
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
