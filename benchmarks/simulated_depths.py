"""How often a study finds the best depth of MTP, or that none is best, and in how many boots. All is simulated."""

import argparse
import itertools
import json
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from autotune.engine import knobs, speculation
from autotune.engine.spelling import launch_with
from benchmarks.simulation.scenarios import DENSE_8B, DENSE_14B, H100, MOE_35B, RTX_4090, RTX_5090, Scenario, pose
from benchmarks.simulation.seeds import parse_with_seeds
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

NEAR, FEW_BOOTS = 0.97, 3
SMALL_MOE = MOE_35B._replace(read=0.5, work=0.2)
"""Its step is about as short as that of the hybrid whose MTP was timed on the H100."""
MACHINES = ((H100, SMALL_MOE), (H100, DENSE_8B), (RTX_5090, MOE_35B), (RTX_4090, DENSE_14B))
LOADS = ((1, 256, 256, 1), (4, 2048, 256, 4))
OWN_DEPTHS, BUDGETS = (0, 2, 5), (15 * 60, 3600)


class Outcome(NamedTuple):
    share: float
    """The true speed of the export, over that of the best depth."""
    boots: int
    """The search took so many, with the baseline's."""
    best_depth: int


def with_mtp(model, **sizes):
    return model._replace(checkpoint=model.checkpoint.but(mtp=True, **sizes))


def own_mtp(depth):
    """The flag of a launch that drafts so many tokens."""
    return f"--{knobs.SPECULATION} '{json.dumps({'method': 'mtp', speculation.DEPTH: depth})}'"


def pose_depths(scenario, seed):
    """The definition, and a problem whose only knob is the depth of MTP."""
    definition, problem = pose(scenario, seed)
    knob = problem.space.knobs[knobs.SPECULATION]
    knob = knob.but(values=tuple(value for value in knob.values if not value or value["method"] == "mtp"))
    return definition, problem.but(space=problem.space.but(knobs={knob.name: knob}))


def study(own_depth, budget, machine, load, seed):
    card, model = machine
    # The seed and the flags decide the drafter, and each machine and load is to have its own.
    seed = 100 * seed + 10 * MACHINES.index(machine) + LOADS.index(load)
    flags = "--max-model-len 8192" + f" {own_mtp(own_depth)}" * bool(own_depth)
    scenario = Scenario(card, 1, with_mtp(model), flags, load)
    definition, problem = pose_depths(scenario, seed)
    knob, world = problem.space.knobs[knobs.SPECULATION], World(scenario, seed)
    state = simulate_study(definition, problem, SimulatedWorker(world, seed), budget)

    def speed(settings):
        return world.true_speed(launch_with(problem.deployment, settings).args)

    best = max(({knob.name: value} for value in knob.values), key=speed)
    boots = sum(boot.searches for boot in state.history.boots.values())
    share = speed(state.best.settings if state.best else {}) / speed(best)
    return Outcome(share, boots, problem.deployment.shape(best).draft_depth)


def main():
    _, seeds = parse_with_seeds(argparse.ArgumentParser(description=__doc__), 10)
    cases = list(itertools.product(OWN_DEPTHS, BUDGETS, MACHINES, LOADS, seeds))
    groups = defaultdict(list)
    with ProcessPoolExecutor() as processes:
        for case, outcome in zip(cases, processes.map(study, *zip(*cases, strict=True)), strict=True):
            groups[case[:2]].append(outcome)
    print("Simulated.\n")
    print("| The launch's depth | Budget | Within 3% | The same, where depth 0 is best | Worst | In 3 boots or fewer |")
    print("|---" * 6 + "|")
    for (own_depth, budget), outcomes in groups.items():
        near = count([outcome.share >= NEAR for outcome in outcomes])
        off = count([outcome.share >= NEAR for outcome in outcomes if not outcome.best_depth])
        few = count([outcome.boots <= FEW_BOOTS for outcome in outcomes])
        print(f"| {own_depth} | {budget // 60}m | {near} | {off} | {min(outcomes).share:.2f} | {few} |")


def count(results):
    return f"{sum(results)} of {len(results)}"


if __name__ == "__main__":
    main()
