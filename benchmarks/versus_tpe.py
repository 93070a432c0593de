"""autotune against one-boot-a-trial TPE on a real GPU, with the same space and workload.

The rival's first trial, the launch as given, runs before anything else, so that both tuners find the launch
compiled, as a user's is. For that trial the rival is charged only autotune's quickest plain boot. Then
autotune runs, and the rival goes on until it has had three times autotune's minutes, with whatever autotune
compiled. Its winner is measured again on a fresh boot, outside its minutes; autotune's confirmation is inside its own.
"""

import argparse
import contextlib
import itertools
import time
from pathlib import Path
from statistics import geometric_mean

import optuna

from autotune import StudySpec, run_study
from autotune.execution.bench import OutOfTimeError
from autotune.execution.local import LocalBench
from autotune.search.space import describe_settings
from autotune.study.machine import DEFAULT_PATIENCE
from autotune.study.pacing import REPEATS
from autotune.study.run import plan_study
from autotune.study.store import Store
from benchmarks.rivals import boot_and_measure, run_rival, tpe_ignoring_crashes

TIME_RATIO = 3


class Rival:
    def __init__(self, problem, bench):
        self.scores, self._deadline = [], float("inf")
        self._trials = run_rival(tpe_ignoring_crashes, problem, bench, seed=0, time_left=self._time_left)

    def run(self, trials=None, seconds=float("inf")):
        self._deadline = time.monotonic() + seconds
        with contextlib.suppress(OutOfTimeError):
            for settings, score in itertools.islice(self._trials, trials):
                outcome = f"{score:,.0f} tok/s" if score else "failed"
                print(f"TPE trial {len(self.scores)}: {outcome}, {describe_settings(settings)}", flush=True)
                self.scores.append((score or 0, settings))

    def best(self):
        return max(self.scores, key=lambda pair: pair[0])

    def _time_left(self):
        # To the bench, zero means no limit.
        return max(self._deadline - time.monotonic(), 1e-3)


def report(tuner, score, seconds, settings):
    print(f"{tuner}: {score:,.0f} tok/s in {seconds / 60:.1f} min, {describe_settings(settings)}", flush=True)


def read_spec():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", default="--max-model-len 8192 --kv-cache-memory-bytes 6000000000")
    parser.add_argument("--budget", default="10m", help="autotune's")
    parser.add_argument("--requests", type=int, default=192, help="of 512 prompt and 128 output tokens, all at once")
    parser.add_argument("--pin", action="append", default=[])
    parser.add_argument("--out", default="studies/versus-tpe", help="a new folder for autotune's study")
    options = parser.parse_args()
    if Path(options.out).exists():
        parser.error(f"--out {options.out} exists, and a resumed study would not be timed whole")
    load = {"prompt_tokens": 512, "output_tokens": 128, "concurrency": options.requests, "requests": options.requests}
    return StudySpec(
        model=options.model, args=options.flags, gpu=0, budget=options.budget, pin=options.pin, out=options.out, **load
    )


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    spec = read_spec()
    problem = plan_study(spec).problem
    with contextlib.closing(LocalBench(problem.deployment.install, {}, DEFAULT_PATIENCE)) as bench:
        rival = Rival(problem, bench)
        rival.run(trials=1)
        if not rival.best()[0]:
            raise SystemExit("The launch as given does not serve. Give --flags that do.")

        started = time.monotonic()
        ours = run_study(spec)
        seconds, state = time.monotonic() - started, Store.open(ours.folder).load()
        report("autotune", ours.best.score, seconds, state.best.settings)

        charged = min(
            boot.boot_seconds for boot in state.history.boots.values() if boot.served and boot.confirms is not None
        )
        started = time.monotonic()
        rival.run(seconds=TIME_RATIO * seconds - charged)
        rival_seconds, (claimed, winner) = charged + time.monotonic() - started, rival.best()
        report("TPE, by its own measurement", claimed, rival_seconds, winner)

        speeds = boot_and_measure(problem, bench, winner, 10_000, repeats=REPEATS)
    if not speeds:
        raise SystemExit("TPE's winner failed on a fresh boot.")
    report("TPE, measured again", geometric_mean(speeds), rival_seconds, winner)
    print(
        f"autotune / TPE = {ours.best.score / geometric_mean(speeds):.2f}, in {seconds / rival_seconds:.2f} of the time"
    )


if __name__ == "__main__":
    main()
