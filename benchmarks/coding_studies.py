"""Simulated studies of `--workload coding`, where the order of kernels and drafters changes with depth."""

import argparse
from statistics import fmean, median

from benchmarks.simulated_search import NEAR, Contest
from benchmarks.simulation.scenarios import DENSE_8B, H100, HYBRID_30B, MOE_35B, RTX_4090, RTX_5090, V036, Scenario
from benchmarks.simulation.seeds import parse_with_seeds
from benchmarks.simulation.worker import SimulatedWorker, simulate_study

MACHINES = ((H100, DENSE_8B), (RTX_5090, MOE_35B), (RTX_4090, HYBRID_30B))
BUDGET = 2 * 3600


def shares_of_the_best(seed, workloads=("coding", "default")):
    """For a study of each workload, the speed of its export under `coding`, over the best that the space has."""
    card, model = MACHINES[seed % len(MACHINES)]
    model = model._replace(checkpoint=model.checkpoint.but(mtp=True))
    pins = "kv-offloading-size", "enable-prefix-caching"
    scenario = Scenario(card, 1, model, "--max-model-len 90112", (), pins, release=V036)
    contests = [Contest(scenario, seed, workload=workload) for workload in workloads]
    states = (simulate_study(c.definition, c.problem, SimulatedWorker(c.world, seed), BUDGET) for c in contests)
    return [contests[0].truth(state.best.settings if state.best else {}) / contests[0].optimum for state in states]


def main():
    _, seeds = parse_with_seeds(argparse.ArgumentParser(description=__doc__), 100)
    coding, default = zip(*map(shares_of_the_best, seeds), strict=True)
    print(
        f"Simulated. Of {len(coding)} coding studies, {fmean(s >= NEAR for s in coding):.0%} export a launch within 3%"
    )
    print(
        f"of the best for that traffic (median {median(coding):.3f} of it). The winner for `default` reaches a median"
    )
    print(f"of {median(default):.3f}, and {min(default):.3f} at worst.")


if __name__ == "__main__":
    main()
