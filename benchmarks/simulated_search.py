"""GPU time to come within 3% of the optimum, on a simulated GPU: against rivals, with wrong guesses, and ablated.

The fair rival is Optuna's TPE with autotune's own rules, repairs, screening and importing ahead: `--sampler tpe`.
"""

import argparse
import contextlib
import functools
import itertools
import random
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean, median

from autotune.engine.spelling import launch_with
from autotune.study.watcher import Watcher
from benchmarks.rivals import run_plain_tpe
from benchmarks.simulation.scenarios import SCENARIOS, V036, pose
from benchmarks.simulation.seeds import parse_with_seeds
from benchmarks.simulation.variants import ABLATIONS, WRONG_GUESSES
from benchmarks.simulation.worker import SimulatedWorker, load_shape, simulate_study
from benchmarks.simulation.world import ContraryWorld, World

NEAR = 0.97
BUDGET = 4 * 3600
"""Seconds. A tuner that has not arrived by then, or has stopped before, is counted as arriving then."""
GUIDED, FAIR, PLAIN = "guided", "fair TPE", "plain TPE"
SLOW_BOOT = 600
"""Seconds that a boot takes more in the table `slow-boots`, whose tuners get five times the budget."""
RIVALS = {
    "rivals": [*WRONG_GUESSES, FAIR, PLAIN],
    "contrary": [FAIR],
    "ablation": list(ABLATIONS),
    "slow-boots": ["no survey"],
}


def budget_of(table):
    return BUDGET * (5 if table == "slow-boots" else 1)


class Contest:
    """One scenario under one seed."""

    def __init__(self, scenario, seed, table="rivals", **options):
        self.scenario = SCENARIOS[scenario]._replace(release=V036) if isinstance(scenario, str) else scenario
        self.seed, self.budget = seed, budget_of(table)
        if table == "slow-boots":
            self.scenario = self.scenario._replace(slow_reading=SLOW_BOOT)
        self.world = (ContraryWorld if table == "contrary" else World)(self.scenario, seed)
        # The optimum may use all of the memory, and no rival leaves any free.
        self.definition, problem = pose(self.scenario, seed, headroom="0", **options)
        if not self.scenario.load:
            self.world.scenario = self.scenario._replace(
                load=load_shape(problem.workload.but(requests=2 * problem.workload.concurrency))
            )
        # Every tuner must keep the launch's context, also where the launch itself cannot boot.
        self.problem = problem.but(objective=problem.objective.but(min_context=problem.deployment.shape({}).length))
        self._known = {}

    def arguments(self, settings):
        return launch_with(self.problem.deployment, self.problem.tidy(settings)).args

    def truth(self, settings):
        if (key := repr(settings)) not in self._known:
            self._known[key] = self.world.true_speed(self.arguments(settings))
        return self._known[key]

    @functools.cached_property
    def optimum(self):
        """It climbs over every pair of knobs from several starts, since the space is too large to list."""
        draw, knobs, best = random.Random(0), self.problem.space.knobs, 0.0
        starts = [{name: draw.choice(knob.values) for name, knob in knobs.items()} for _ in range(200)]
        for leader in [{}, *sorted(starts, key=self.truth)[-3:]]:
            reached = -1
            while self.truth(leader) > reached:
                reached = self.truth(leader)
                for pair in itertools.combinations(knobs, 2):
                    moves = itertools.product(*(knobs[name].values for name in pair))
                    moved = (leader | dict(zip(pair, move, strict=True)) for move in moves)
                    leader = max([leader, *moved], key=self.truth)
            best = max(best, reached)
        return best

    def is_near(self, settings):
        return self.truth(settings) >= NEAR * self.optimum

    def arrival(self, tuner):
        """The GPU minutes until the tuner's leader is truly near the optimum, or None."""
        worker = SimulatedWorker(self.world, self.seed)
        try:
            if tuner == PLAIN:
                self._run_plain_tpe(worker)
            else:
                problem = self.problem.but(sampler="tpe" if tuner == FAIR else "guided")
                with (WRONG_GUESSES | ABLATIONS).get(tuner, contextlib.nullcontext)():
                    simulate_study(self.definition, problem, worker, self.budget, _Referee(self, worker))
        except _ArrivedError as arrived:
            return arrived.args[0] / 60
        return None

    def _run_plain_tpe(self, worker):
        def is_wrong(settings):
            """It checks no outputs, and is spared the kernels that compute garbage all the same."""
            return self.world.is_garbage(self.world.resolve(self.arguments(settings)))

        best = 0
        for settings, score in run_plain_tpe(self.problem, worker, self.seed, is_wrong):
            if score > best and self.is_near(settings):
                raise _ArrivedError(worker.gpu_seconds)
            best = max(best, score)
            if worker.now > self.budget:
                return


class _ArrivedError(Exception):
    """It ends a study that has come near the optimum."""


class _Referee(Watcher):
    def __init__(self, contest, worker):
        self._contest, self._worker, self._arrived = contest, worker, False

    def begin(self, view, _):
        self._view = view

    def trial_ended(self, _):
        with self._view.now() as now:
            leader = now.history.reference and now.search.posterior.ranked[0]
        if leader and not leader.miss and not self._arrived and self._contest.is_near(leader.settings):
            self._arrived = True
            raise _ArrivedError(self._worker.gpu_seconds)

    boot_ended = trial_ended


def arrivals(name, seed, table, tuners):
    contest = Contest(name, seed, table)
    return {tuner: contest.arrival(tuner) for tuner in tuners}


def print_table(results, tuners, budget):
    """A column for each scenario. The ratio leaves out the one in which the launch is the optimum."""

    def minutes(name, tuner):
        return median(run[tuner] or budget / 60 * SCENARIOS[name].cards for run in results[name])

    rated = [name for name in results if not SCENARIOS[name].defaults_win]
    print("| Tuner |", " | ".join(results), f"| Against {GUIDED} | Arrived |\n" + "|---" * (len(results) + 3) + "|")
    for tuner in tuners:
        ratio = geometric_mean(minutes(name, tuner) / minutes(name, GUIDED) for name in rated)
        arrived = [run[tuner] is not None for name in rated for run in results[name]]
        cells = [tuner, *(f"{minutes(name, tuner):.1f}" for name in results), f"{ratio:.2f}x"]
        print("|", " | ".join(cells), f"| {sum(arrived)} of {len(arrived)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=RIVALS, nargs="?", default="rivals")
    options, seeds = parse_with_seeds(parser, 10)
    tuners = [GUIDED, *RIVALS[options.table]]
    names = [name for name in SCENARIOS if options.table == "rivals" or not SCENARIOS[name].defaults_win]
    with ProcessPoolExecutor() as processes:
        submit = functools.partial(processes.submit, arrivals, table=options.table, tuners=tuners)
        jobs = {name: [submit(name, seed) for seed in seeds] for name in names}
        results = {name: [job.result() for job in runs] for name, runs in jobs.items()}
    print("Simulated. Median GPU minutes to come within 3% of the optimum.\n")
    print_table(results, tuners, budget_of(options.table))


if __name__ == "__main__":
    main()
