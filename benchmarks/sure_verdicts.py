"""Simulated GPU minutes until a study has proved a launch within 3% of the optimum, with the least budget that does."""

import argparse
from statistics import geometric_mean, median

from benchmarks.simulated_search import Contest
from benchmarks.simulation.scenarios import SCENARIOS
from benchmarks.simulation.seeds import parse_with_seeds
from benchmarks.simulation.worker import SimulatedWorker, simulate_study

BUDGETS = [300 * 2 ** (step / 2) for step in range(10)]


def minutes(name, seed):
    """A study that never gets there counts as taking twice the largest budget."""
    contest = Contest(name, seed)
    for budget in BUDGETS:
        worker = SimulatedWorker(contest.world, seed)
        state = simulate_study(contest.definition, contest.problem, worker, budget)
        if state.progress.verdict.status == "proved" and contest.is_near(state.best.settings):
            return worker.gpu_seconds / 60
    return 2 * BUDGETS[-1] / 60 * contest.scenario.cards


def main():
    _, seeds = parse_with_seeds(argparse.ArgumentParser(description=__doc__), 5)
    medians = []
    for name in (name for name, scenario in SCENARIOS.items() if not scenario.defaults_win):
        runs = [minutes(name, seed) for seed in seeds]
        medians.append(median(runs))
        print(f"{name}: a median of {medians[-1]:.1f}, from {', '.join(f'{run:.0f}' for run in runs)}", flush=True)
    print(f"Simulated. The geometric mean of these is {geometric_mean(medians):.1f} GPU minutes.")


if __name__ == "__main__":
    main()
