"""Simulated capacity studies on short budgets: is the budget kept, and the gain handed over?"""

import argparse
import math
import random
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.layouts import truth
from benchmarks.random_studies import CARDS, MODELS
from benchmarks.simulation.scenarios import Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World


class Row(NamedTuple):
    seed: int
    used: float
    """The share of the budget."""
    found: float
    exported: float
    """The best trial's true capacity and the winner's, over the baseline's. It is zero without a winner."""
    proved: bool


def run_one(seed):
    """A study of 10 to 40 minutes on one card. It gives no row if no trial keeps the limits."""
    draw = random.Random(f"capacity-{seed}")
    card = draw.choice(CARDS)
    model = draw.choice([model for model in MODELS if model.checkpoint.weight_bytes / 2**30 < 0.8 * card.gib])
    flags = draw.choice(["", "--enforce-eager", "--max-num-seqs 8", "--max-num-seqs 32"])
    scenario = Scenario(card, 1, model, f"--max-model-len 8192 {flags}", (), ("speculative-config",))
    lengths = {"prompt_tokens": draw.choice([256, 512, 2048]), "output_tokens": draw.choice([64, 128, 256])}
    slo = [f"ttft_p95<={draw.choice([1, 3])}s", f"tpot_p95<={draw.choice([50, 100])}ms"]
    definition, problem = pose(scenario, seed, objective="capacity", slo=slo, **lengths)
    world, budget = World(scenario, seed), 600 * math.exp(draw.uniform(0, math.log(4)))
    worker = SimulatedWorker(world, seed, boot_noise=draw.uniform(0.01, 0.05), first_boot=draw.uniform(1, 3))
    worker.warm_caches(definition.launch.args)
    state = simulate_study(definition, problem, worker, budget)
    served = [trial for trial in state.history.trials if trial.status == "complete"]
    if not served:
        return None
    true = {trial.number: truth(world, state.problem, trial.settings) for trial in served}
    base = max(truth(world, state.problem, state.history.reference.settings), 1)
    exported = truth(world, state.problem, state.best.settings) if state.best else 0
    proved = state.progress.verdict.status == "proved"
    return Row(seed, worker.now / budget, max(true.values()) / base, exported / base, proved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=10_000, help="the rules were developed on seeds below this")
    options = parser.parse_args()
    with ProcessPoolExecutor() as processes:
        seeds = range(options.first_seed, options.first_seed + options.studies)
        rows = list(filter(None, processes.map(run_one, seeds)))

    def share(what, among, holds):
        missed = [row.seed for row in among if not holds(row)]
        print(f"| {what} | {len(among) - len(missed)} of {len(among)} |", *missed[:12])

    gains = [row for row in rows if row.found >= 1.1]
    print("Simulated. After each row come the seeds of its exceptions.\n\n| Studies that | Result |\n|---|---|")
    share("end within 110% of the budget", rows, lambda row: row.used <= 1.1)
    share("export a launch", rows, lambda row: row.exported)
    share("export a true gain of 10% that a trial had", gains, lambda row: row.exported >= min(1.1, 0.97 * row.found))
    share("prove it", gains, lambda row: row.proved)
    mean = geometric_mean(row.exported or 1 for row in rows)
    print(f"\nExported over the baseline: {mean:.3f}, as a geometric mean in which no export counts as 1.")


if __name__ == "__main__":
    main()
