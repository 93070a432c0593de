"""GPU time that `run --after` takes to come within 3% of the optimum, against fresh studies. All is simulated.

An upgrade changes the speed of about one kernel in three, breaks one and adds one, each drawn at random.
"""

import argparse
import random
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean, median

from autotune.engine.kernels import KERNEL_KNOBS
from autotune.study.setup.after import with_earlier
from benchmarks.simulated_search import BUDGET, GUIDED, Contest
from benchmarks.simulation.scenarios import INSTALL, SCENARIOS, pose
from benchmarks.simulation.seeds import parse_with_seeds
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import UpgradedWorld, World

NAMES = [name for name, scenario in SCENARIOS.items() if not scenario.defaults_win]
EARLIER_BUDGET = 3600
AFTER, UNRELATED, FRESH, NO_SURVEY = "after", "after an unrelated model", "fresh", "fresh, no survey"


def earlier_study(scenario, seed, install=INSTALL):
    worker = SimulatedWorker(World(scenario, seed), seed)
    return simulate_study(*pose(scenario, seed, install), worker, EARLIER_BUDGET)


def upgrade(name, seed):
    """The contest on the new vLLM, and the install of the old one."""
    contest, draw = Contest(name, seed), random.Random(f"upgrade-{name}-{seed}")
    world, space = contest.world, contest.problem.space.knobs
    working = [
        (knob, layer, kernel)
        for knob, layer in KERNEL_KNOBS.items()
        for kernel in (space[knob].values if knob in space and layer != "attention" else ())
        if kernel != "auto" and world.is_working_choice(layer, kernel)
    ]
    if not working:
        contest.world = UpgradedWorld(contest.scenario, seed, None)
        return contest, INSTALL.but(version="0.25.0")
    (knob, _, added), *others = draw.sample(working, min(len(working), 2))
    flag = INSTALL.flags[knob]
    flags = INSTALL.flags | {knob: flag.but(choices=tuple(choice for choice in flag.choices if choice != added))}
    contest.world = UpgradedWorld(contest.scenario, seed, others[0][1:] if others else None)
    return contest, INSTALL.but(version="0.25.0", flags=flags)


def arrivals(name, seed):
    """GPU minutes, by tuner, and those of one boot."""
    contest, old_install = upgrade(name, seed)
    scenario, fresh = contest.scenario, contest.problem
    minutes = {FRESH: contest.arrival(GUIDED), NO_SURVEY: contest.arrival("no survey")}
    other = random.Random(seed).choice([s for s in map(SCENARIOS.get, NAMES) if s.model != scenario.model])
    for tuner, state in ((AFTER, earlier_study(scenario, seed, old_install)), (UNRELATED, earlier_study(other, seed))):
        contest.problem = with_earlier(fresh, state, [])
        minutes[tuner] = contest.arrival(GUIDED)
    compiled = contest.world.resolve(contest.arguments({"enforce-eager": False}))
    boot = SimulatedWorker(contest.world, seed).boot_seconds(compiled, ahead=True, cached=False) / 60 * scenario.cards
    return {tuner: each or BUDGET / 60 * scenario.cards for tuner, each in minutes.items()} | {"one boot": boot}


def main():
    _, seeds = parse_with_seeds(argparse.ArgumentParser(description=__doc__), 10)
    with ProcessPoolExecutor() as processes:
        jobs = {name: [processes.submit(arrivals, name, seed) for seed in seeds] for name in NAMES}
        results = {name: [job.result() for job in runs] for name, runs in jobs.items()}
    print("Simulated. Median GPU minutes to come within 3% of the new optimum.\n")
    print("| Study |", " | ".join(NAMES), "| Geometric mean |\n" + "|---" * (len(NAMES) + 2) + "|")
    for tuner in (AFTER, FRESH, NO_SURVEY, UNRELATED):
        medians = [median(run[tuner] for run in results[name]) for name in NAMES]
        print("|", tuner, "|", " | ".join(f"{each:.1f}" for each in [*medians, geometric_mean(medians)]), "|")
    runs = [run for name in NAMES for run in results[name]]
    for other in (FRESH, NO_SURVEY):
        print(f"\n{AFTER} / {other}, median of the runs: {median(run[AFTER] / run[other] for run in runs):.2f}")
    extra = sorted((run[UNRELATED] - run[FRESH]) / run["one boot"] for run in runs)
    print(f"\nBoots more {UNRELATED}: median {median(extra):.1f}, worst {extra[-1]:.1f}")


if __name__ == "__main__":
    main()
