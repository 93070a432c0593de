"""Simulated studies drawn at random: is the budget kept, the gain handed over, and the verdict honest?"""

import argparse
import math
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from autotune.engine import knobs
from autotune.engine.spelling import launch_with
from benchmarks.simulation import scenarios
from benchmarks.simulation.worker import SimulatedWorker, load_shape, simulate_study
from benchmarks.simulation.world import World

CARDS = [
    scenarios.H100,
    scenarios.RTX_5090,
    scenarios.RTX_4090,
    scenarios.RTX_5060_TI,
    scenarios.Card("RTX 3090", 23.6, 86, 0.28, 0.15),
    scenarios.Card("RTX PRO 6000", 95, 120, 0.53, 0.5),
]
MODELS = [scenarios.DENSE_8B, scenarios.DENSE_14B, scenarios.DENSE_27B, scenarios.MOE_35B, scenarios.HYBRID_30B]
WORKLOADS = [None, "interactive", "interactive", "chat", "documents", "batch", "numbers", "numbers"]


class NoGainWorld(World):
    """Every launch that boots is exactly as fast as one and the same, so that only noise can tell them apart."""

    def seconds(self, config, capacity, load, limits=None):
        return super().seconds(self.resolve({"max-model-len": 1}), 10**7, load)


def draw_study(seed, has_gains=True):
    """The world, the definition, the problem, the worker and the budget in boots."""
    draw = random.Random(f"study-{seed}")
    model = draw.choice(MODELS)
    longest = draw.choice([32_768, 131_072, 262_144, 262_144])
    model = model._replace(checkpoint=model.checkpoint.but(max_length=longest))
    card = draw.choice(CARDS)
    cards = 1 if model.checkpoint.weight_bytes / 2**30 < 0.8 * card.gib else 2
    objective = draw.choice(["throughput", "throughput", "throughput", "latency", "context"][: 4 + has_gains])
    # Without a length of its own, a launch asks for the model's maximum, which most cards cannot hold.
    flags = [f"-tp {cards}", draw.choice(["", "--max-model-len 16384", "--max-model-len 32768"])]
    flags += [
        flag for flag, chance in (("--enforce-eager", 0.3), ("--kv-cache-dtype fp8", 0.1)) if draw.random() < chance
    ]
    flags += [draw.choice(["", "", "--max-num-seqs 4", "--max-num-seqs 32"])]
    flags += [draw.choice(["", "", "--gpu-memory-utilization 0.88", "--gpu-memory-utilization 0.99"])]
    options, load = {"objective": objective}, ()
    if objective != "context" and (workload := draw.choice(WORKLOADS)) == "numbers":
        users = draw.choice([1, 4, 16, 64, 192])
        load = (users, draw.choice([128, 512, 2048]), draw.choice([64, 256]), users)
    elif objective != "context":
        options["workload"] = workload
    scenario = scenarios.Scenario(card, cards, model, " ".join(flags), load)
    world = (World if has_gains else NoGainWorld)(scenario, seed)
    definition, problem = scenarios.pose(scenario, seed, **options)
    noise = draw.uniform(0.01, 0.08)
    worker = SimulatedWorker(world, seed, boot_noise=noise, first_boot=draw.uniform(1, 4))
    worker.warm_caches(definition.launch.args)
    return world, definition, problem, worker, math.exp(draw.uniform(math.log(3), math.log(60))), noise


def boot_unit(world, worker, args):
    """A boot, as budgets count them: a plain one of the launch with CUDA graphs, compiled before, and 15 s of use."""
    return worker.boot_seconds(world.resolve(args | {"enforce-eager": False})) + 15


def true_merit(world, state, settings):
    """The objective without noise, where more is better. Zero for a launch that fails, is wrong or loses context."""
    config = world.resolve(launch_with(state.problem.deployment, state.problem.tidy(settings)).args)
    facts, failure = world.boot(config)
    if failure or world.is_garbage(config):
        return 0
    speed = 1 / world.seconds(config, facts.kv_cache_tokens, load_shape(state.workload))
    if state.problem.objective.name == "context":
        # Speed counts only between launches that both reach the model's maximum.
        at_most = state.history.reference.context == world.checkpoint.max_length == facts.max_model_len
        return (
            facts.max_model_len * (speed if at_most else 1)
            if at_most or state.history.reference.context < world.checkpoint.max_length
            else 0
        )
    return speed * (facts.max_model_len >= state.history.reference.context)


def best_gain(world, state, base):
    """By climbing one knob at a time from the reference."""
    leader, reached = dict(state.history.reference.settings), 0
    if state.problem.objective.name == "context":
        leader[knobs.LENGTH] = knobs.AUTO
    while (merit := true_merit(world, state, leader)) > reached:
        reached = merit
        for name, knob in state.problem.space.knobs.items():
            moves = (leader | {name: value} for value in knob.values)
            leader = max([leader, *moves], key=lambda settings: true_merit(world, state, settings))
    return reached / base


def measured_gain(state, trial):
    objective, reference = state.problem.objective, state.history.reference
    return objective.exact_ratio(trial, reference) or objective.speed_ratio(trial.measurements, reference.measurements)


def run_one(seed, has_gains=True, watcher=None):
    world, definition, problem, worker, boots, noise = draw_study(seed, has_gains)
    unit = boot_unit(world, worker, definition.launch.args)
    state = simulate_study(definition, problem, worker, boots * unit, watcher)
    verdict, history, reference = state.progress.verdict, state.history, state.history.reference
    left = boots - worker.now / unit
    row = {"seed": seed, "boots": boots, "noise": noise, "used": worker.now / (boots * unit), "verdict": verdict.status}
    searched = reference and any(trial.number > reference.number for trial in history.trials)
    # It stopped with half of its budget unspent, and either tried nothing or has nothing to show.
    row["gave_up"] = left > boots / 2 and (not searched or verdict.winner is None)
    row |= {
        "measured": 1,
        "showed": False,
        "exported": None,
        "exists": 1,
        "dead": bool(history.trials and history.trials[0].failure),
    }
    row["changed"], row["offered"] = verdict.reason is not None, None
    row["lossy"] = row["changed"] and verdict.finalist.lossy
    if reference:
        base = true_merit(world, state, reference.settings)
        true = {t.number: true_merit(world, state, t.settings) / base for t in history.trials if t.status == "complete"}
        row["measured"] = max(true.values())
        row["showed"] = any(
            ratio >= 1.1 and measured_gain(state, history.trials[n]) >= 1.1 for n, ratio in true.items()
        )
        row["exported"] = state.best and true_merit(world, state, state.best.settings) / base
        row["offered"] = true.get(verdict.candidate)
        row["exists"] = best_gain(world, state, base) if has_gains else 1
    return row, state


def summary_row(seed, has_gains):
    return run_one(seed, has_gains)[0]


def report(rows, flat_rows):
    def share(what, target, among, holds):
        missed = [row["seed"] for row in among if not holds(row)]
        count = len(among) - len(missed)
        seeds = missed if len(missed) < count else [row["seed"] for row in among if holds(row)]
        print(f"| {what} | {target} | {count} of {len(among)} ({count / max(len(among), 1):.1%}) |", *seeds[:12])

    def exports_gain(row, how="exported"):
        return (row[how] or 0) >= min(1.1, 0.97 * row["measured"])

    found = [row for row in rows if row["measured"] >= 1.1]
    ample = [row for row in rows if row["boots"] >= 20 and row["noise"] <= 0.03 and row["exists"] >= 1.2]
    print("Simulated. After each row come the seeds of its exceptions.\n")
    print("| Studies that | Target | Result |\n|---|---|---|")
    share("end within 110% of the budget", "all", rows, lambda row: row["used"] <= 1.1)
    share("give up early, with 8 boots or more", "none", [r for r in rows if r["boots"] >= 8], lambda r: r["gave_up"])
    showed = [row for row in found if row["showed"]]
    share("export a true gain of 10% that measured so", "90%", showed, exports_gain)
    share("export or offer it", "98%", showed, lambda row: exports_gain(row) or exports_gain(row, "offered"))
    share("export a true gain of 10%, however it measured", "", found, exports_gain)
    share("export a launch that is 3% slower", "under 2%", rows, lambda row: (row["exported"] or 1) <= 0.97)
    share("export any launch", "", rows, lambda row: row["exported"] is not None)
    share("prove a gain, of 20% or more, in 20 boots", "80%", ample, lambda row: row["verdict"] == "proved")
    share("prove a gain where none exists", "under 3%", flat_rows, lambda row: row["verdict"] == "proved")
    share("export a change where no gain exists", "under 10%", flat_rows, lambda row: row["changed"])
    share("export a lossy change where no gain exists", "under 1%", flat_rows, lambda row: row["lossy"])
    kept = [(row["exported"] or 1) / row["measured"] for row in found]
    print(f"\nExported against the best measured: median {median(kept):.3f}; {sum(k >= 0.95 for k in kept)} within 5%.")
    print(
        "Verdicts:",
        dict(Counter(row["verdict"] for row in rows)),
        f"with {sum(r['dead'] for r in rows)} dead baselines",
    )
    print("Verdicts where no gain exists:", dict(Counter(row["verdict"] for row in flat_rows)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=300)
    parser.add_argument("--without-gain", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=20_000, help="the rules were developed on seeds below this")
    options = parser.parse_args()
    first, count = options.first_seed, options.studies
    with ProcessPoolExecutor() as processes:
        rows = list(processes.map(summary_row, range(first, first + count), [True] * count))
        seeds = range(start := first + max(count, 1000), start + options.without_gain)
        report(rows, list(processes.map(summary_row, seeds, [False] * len(seeds))))


if __name__ == "__main__":
    main()
