"""The depth that a study chooses, against a sweep of every depth, under synthetic acceptance. It needs a GPU."""

import argparse
import contextlib
import itertools
import json
import shlex
from pathlib import Path
from statistics import geometric_mean

from autotune.cli.watch import watch_study
from autotune.engine import knobs, speculation
from autotune.engine.causes import Failure
from autotune.report.result import Result
from autotune.search.space_file import read_space
from autotune.study.run import run_study
from autotune.study.setup.spec import StudySpec
from autotune.study.storage.store import Store
from benchmarks.shared_card import SharedCard

REPEATS = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "--flags", required=True, help="with a fixed cache and a small share: the sweep shares the card"
    )
    parser.add_argument("--rates", default="0.7,0.4,0.2,0.08,0.03", help="the drafts accepted at each position")
    parser.add_argument("--budget", default="11m")
    parser.add_argument("--out", required=True)
    options = parser.parse_args()
    rates = list(map(float, options.rates.split(",")))
    config = {"method": "mtp", speculation.DEPTH: len(rates), "rejection_sample_method": "synthetic"}
    config["synthetic_acceptance_rates"] = rates
    spec = StudySpec(
        model=options.model,
        args=[*shlex.split(options.flags), f"--{knobs.SPECULATION}", json.dumps(config)],
        pin=list(read_space("default")),
        prompt_tokens=256,
        output_tokens=256,
        concurrency=1,
        gpu="0",
        budget=options.budget,
        out=options.out,
    )
    watch_study(lambda watcher: run_study(spec, watcher))
    state = Store.open(Path(options.out)).load()
    problem = state.problem.but(workload=state.workload)
    # A study that exports nothing leaves the user with the launch as it was.
    chosen = problem.deployment.shape(state.best.settings if state.best else {}).draft_depth
    searched = sum(boot.searches for boot in state.history.boots.values())
    print(f"The study chose depth {chosen}. Its search took {searched} boots, with the baseline's.", flush=True)
    speeds = sweep(problem, [None, *speculation.at_each_depth(config)])
    means = {depth: geometric_mean(seen) for depth, seen in speeds.items()}
    for depth, seen in speeds.items():
        print(f"Depth {depth}: {means[depth]:.0f} tok/s ({min(seen):.0f} to {max(seen):.0f}), synthetic")
    print(f"Chosen / best of the sweep = {means.get(chosen, 0) / max(means.values()):.3f}")
    result = Result(state)
    for trial in state.history.trials:
        if boots := result.proofs(trial):
            scores = ", ".join(f"{problem.objective.score(boot, boot.gpus):.0f}" for boot in boots)
            print(f"Confirming boots at depth {problem.deployment.shape(trial.settings).draft_depth}: {scores} tok/s")


def sweep(problem, configs):
    """The speeds at each depth that boots."""
    candidates = [{knobs.SPECULATION: config} for config in configs]
    with contextlib.closing(SharedCard(problem, len(configs))) as card, card.serving(candidates) as workers:
        speeds = {}
        for depth, worker in enumerate(workers):
            if isinstance(worker, Failure):
                print(f"Depth {depth} failed ({worker.cause}): {worker.evidence}")
            else:
                speeds[depth] = []
        for _, depth in itertools.product(range(REPEATS), speeds):
            speeds[depth].append(card.speed(workers[depth]))
    return speeds


if __name__ == "__main__":
    main()
