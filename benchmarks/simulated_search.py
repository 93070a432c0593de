"""GPU time to come within 3% of the optimum: autotune against four rivals, on a simulated GPU."""

import argparse
import itertools
import math
import random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from autotune.engine.spelling import launch_with
from autotune.study.watcher import Watcher
from benchmarks.rivals import RIVALS, run_rival
from benchmarks.simulation.scenarios import SCENARIOS, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

NEAR = 0.97
HORIZON = 8 * 3600
"""Seconds. A tuner that has not arrived by then is counted as arriving then, which flatters it."""


def optimum(problem, truth):
    """By climbing over every pair of knobs from many starts: the space is too large to list."""
    draw, knobs, best = random.Random(0), problem.space.knobs, 0.0
    starts = [{name: draw.choice(knob.values) for name, knob in knobs.items()} for _ in range(200)]
    for leader in [{}, *sorted(starts, key=truth)[-3:]]:
        reached = -1
        while truth(leader) > reached:
            reached = truth(leader)
            for pair in itertools.combinations(knobs, 2):
                moves = itertools.product(*(knobs[name].values for name in pair))
                leader = max([leader, *(leader | dict(zip(pair, move, strict=True)) for move in moves)], key=truth)
        best = max(best, reached)
    return best


class _Curve(Watcher):
    """The true speed of the setting that leads by measured score, as every tuner's is taken."""

    def __init__(self, worker, truth):
        self.worker, self.truth, self.points = worker, truth, []

    def begin(self, view, _):
        self.state = view.state

    def trial_ended(self, _):
        leader = self.state.problem.objective.best(self.state.history.trials)
        self.points.append((self.worker.gpu_seconds, self.truth(leader.settings) if leader else 0))

    boot_ended = trial_ended


def contest(name, seed, with_rivals=True):
    scenario = SCENARIOS[name]
    world, (definition, problem) = World(scenario, seed), pose(scenario, seed)
    length, known = problem.deployment.shape({}).length, {}

    def arguments(settings):
        return launch_with(problem.deployment, problem.tidy(settings)).args

    def truth(settings):
        if (key := tuple(settings.items())) not in known:
            known[key] = world.true_speed(arguments(settings))
        return known[key]

    # Every tuner must keep the launch's context, also where the launch itself cannot boot.
    problem = problem.but(objective=problem.objective.but(min_context=length))
    top, worker = optimum(problem, truth), SimulatedWorker(world, seed)
    state = simulate_study(definition, problem, worker, HORIZON / 4, curve := _Curve(worker, truth))
    curves, boots = {"autotune": curve.points}, state.history.boots.values()
    for rival, strategy in RIVALS.items() if with_rivals else ():
        worker, points, best, speed = SimulatedWorker(world, seed), curves.setdefault(rival, []), 0, 0
        # The rivals check no outputs. They are spared the kernels that compute garbage all the same.
        trials = run_rival(
            strategy, problem, worker, seed, is_wrong=lambda s: world.is_garbage(world.resolve(arguments(s)))
        )
        for settings, score in trials:
            best, speed = (score, truth(settings)) if (score or 0) > best else (best, speed)
            points.append((worker.gpu_seconds, speed))
            if worker.now > HORIZON or speed >= NEAR * top:
                break
    return {
        "curves": {tuner: [(seconds, speed / top) for seconds, speed in points] for tuner, points in curves.items()},
        "start": truth({}) / top,
        "winner": truth(state.best.settings) / top if state.best else 0,
        "total": state.progress.gpu_seconds,
        "boots": len(boots),
        "failed": sum(bool(boot.failure) for boot in boots),
    }


def arrival(points, cards):
    return next((seconds for seconds, share in points if share >= NEAR), HORIZON * cards)


def print_table(results):
    tuners, ratios = list(next(iter(results.values()))[0]["curves"]), []
    print("Simulated. Median GPU minutes to come within 3% of the optimum.\n")
    print(
        "| Scenario | Launch / optimum |",
        " | ".join(tuners),
        "| Best rival / autotune | Winner / optimum | Whole study | Boots failed |",
    )
    print("|---" * (len(tuners) + 6) + "|")
    for name, runs in results.items():
        minutes = [
            np.median([arrival(run["curves"][tuner], SCENARIOS[name].cards) for run in runs]) / 60 for tuner in tuners
        ]
        start, winner, total = (np.median([run[key] for run in runs]) for key in ("start", "winner", "total"))
        ratio = min(minutes[1:], default=math.nan) / minutes[0]
        ratios += [ratio] * bool(start < NEAR)
        failed = sum(run["failed"] for run in runs) / sum(run["boots"] for run in runs)
        cells = [
            name,
            f"{start:.2f}",
            *(f"{m:.1f}" for m in minutes),
            f"{ratio:.1f}x",
            f"{winner:.3f}",
            f"{total / 60:.0f}",
            f"{failed:.1%}",
        ]
        print("|", " | ".join(cells), "|")
    everything = [run for runs in results.values() for run in runs]
    print(
        "\nGeometric mean where the launch is not already there: "
        f"{math.prod(ratios) ** (1 / len(ratios)):.1f}x less GPU time."
    )
    print(
        f"Boots that failed: {sum(run['failed'] for run in everything) / sum(run['boots'] for run in everything):.1%}."
    )


def plot(results, path):
    import matplotlib.pyplot as plt

    shown = {name: runs for name, runs in results.items() if not SCENARIOS[name].defaults_win}
    figure, axes = plt.subplots(
        math.ceil(len(shown) / 3), 3, figsize=(11, 6), sharex=True, layout="constrained", squeeze=False
    )
    minutes = np.geomspace(2, 480, 120)
    for axis, (name, runs) in zip(axes.flat, shown.items(), strict=False):
        for tuner in runs[0]["curves"]:
            curves = [
                [next((s for t, s in reversed(run["curves"][tuner]) if t <= m * 60), 0) for m in minutes]
                for run in runs
            ]
            axis.step(
                minutes, np.median(curves, axis=0), where="post", label=tuner, lw=2.5 if tuner == "autotune" else 1
            )
        axis.axhline(NEAR, color="grey", lw=0.5, ls="--")
        axis.set(title=name, xscale="log", ylim=(0.4, 1.02))
    axes.flat[0].legend(fontsize=8)
    figure.supxlabel("GPU minutes (simulated; median over seeds)")
    figure.supylabel("Leader's true speed / optimum")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=100, help="the search was developed on seeds below 100")
    parser.add_argument("--scenario", action="append", choices=SCENARIOS)
    parser.add_argument("--alone", action="store_true", help="without the rivals")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with ProcessPoolExecutor() as processes:
        jobs = {
            name: [processes.submit(contest, name, s, not options.alone) for s in seeds]
            for name in options.scenario or SCENARIOS
        }
        results = {name: [job.result() for job in runs] for name, runs in jobs.items()}
    print_table(results)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
