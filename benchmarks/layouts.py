"""How often a study chooses a layout within 3% of the best, on simulated hosts of 2, 4 and 8 cards."""

import argparse
import itertools
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from autotune.engine import knobs
from autotune.engine.spelling import launch_with
from autotune.search.space_file import read_space
from benchmarks.simulation.scenarios import DENSE_8B, DENSE_14B, FAST_LINK, RTX_4090, SLOW_LINK, Scenario, pose
from benchmarks.simulation.seeds import parse_with_seeds
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

NEAR, BUDGET = 0.97, 2 * 3600
LAYOUT = (knobs.TENSOR_PARALLEL, knobs.PIPELINE_PARALLEL, knobs.DATA_PARALLEL)
LINKS = {"fast": FAST_LINK, "slow": SLOW_LINK}
WORLDS = {"ample cache": (DENSE_8B, 256, 128), "starved cache": (DENSE_14B, 1536, 192)}
OBJECTIVES = {
    "capacity": {"objective": "capacity", "slo": ["ttft_p95<=3s", "tpot_p95<=80ms"]},
    "per GPU": {"per_gpu": True, "concurrency": 32},
}


def truth(world, problem, settings):
    """The objective's figure without noise."""
    config, shape = world.resolve(launch_with(problem.deployment, settings).args), problem.deployment.shape(settings)
    facts, failure = world.boot(config)
    lengths, cache = (problem.workload.prompt_tokens.low, problem.workload.output_tokens.low), facts.kv_cache_tokens
    if failure:
        return 0
    if not problem.objective.slos:
        users = problem.workload.times(problem.load_share(shape)).concurrency
        return (
            users
            / world.layout_seconds(config, cache, (2 * users, *lengths, users), None, shape.replicas)
            / shape.all_gpus
        )
    low, high = 0, 2048
    while high - low > 1:
        times = world.steady_ms(
            config, cache, lengths, (each := (low + high) // 2) * shape.engines, None, shape.replicas
        )
        keeps = all(ms <= slo.limit_ms for ms, slo in zip(times, problem.objective.slos, strict=True))
        low, high = (each, high) if keeps else (low, each)
    return low * shape.engines


def study(objective, kind, cards, link, seed):
    """The winner's share of the best layout's figure, and whether that layout splits the model."""
    model, prompt, output = WORLDS[kind]
    scenario = Scenario(RTX_4090, cards, model, "--max-model-len 8192", (), link=LINKS[link])
    pins = [name for name in read_space("default") if name not in LAYOUT]
    options = {"prompt_tokens": prompt, "output_tokens": output} | OBJECTIVES[objective]
    definition, problem = pose(scenario._replace(pins=(*pins, knobs.SPECULATION)), seed, **options)
    world = World(scenario, seed)
    state = simulate_study(definition, problem, SimulatedWorker(world, seed), BUDGET)
    degrees = itertools.product(*(problem.choices(name, {}) for name in LAYOUT))
    layouts = [problem.with_replicas(problem.tidy(dict(zip(LAYOUT, each, strict=True)))) for each in degrees]
    figures = [(truth(world, problem, s), s) for s in layouts if problem.deployment.has_room_for(s)]
    best, settings = max(figures, key=lambda pair: pair[0])
    return truth(world, problem, state.best.settings) / best, problem.deployment.shape(settings).model_shards > 1


def main():
    _, seeds = parse_with_seeds(argparse.ArgumentParser(description=__doc__), 5)
    cases = list(itertools.product(OBJECTIVES, WORLDS, (2, 4, 8), LINKS, seeds))
    with ProcessPoolExecutor() as processes:
        results = list(processes.map(study, *zip(*cases, strict=True)))
    ran, near = Counter(), Counter()
    for (objective, *case), (share, splits) in zip(cases, results, strict=True):
        ran[key := (objective, "splitting the model" if splits else "replicas")] += 1
        near[key] += share >= NEAR
        if share < NEAR:
            print(f"Missed: {objective}, {case}: {share:.2f} of the best")
    print("Simulated.\n\n| Objective | The best layout is | Within 3% |\n|---|---|---|")
    for key in sorted(ran):
        print(f"| {' | '.join(key)} | {near[key]} of {ran[key]} |")


if __name__ == "__main__":
    main()
