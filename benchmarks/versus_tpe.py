"""autotune against one-boot-a-trial TPE on a real GPU, with the same space and workload.

The launch is booted once beforehand, as a user's has been, so both find it compiled. autotune runs first. The
rival then gets three times the minutes that autotune took, and whatever autotune compiled. Its winner is
measured again on a fresh boot, outside its minutes, as autotune's was inside its own.
"""

import argparse
import contextlib
import time
from pathlib import Path
from statistics import geometric_mean

from autotune import StudySpec, run_study
from autotune.execution.bench import OutOfTimeError
from autotune.execution.local import LocalBench
from autotune.search.space import describe_settings
from autotune.study.pacing import REPEATS
from autotune.study.run import plan_study
from autotune.study.store import Store
from benchmarks.rivals import boot_and_measure, run_rival, tpe_ignoring_crashes

LOAD = {"prompt_tokens": 512, "output_tokens": 128, "concurrency": 192, "requests": 192}


def run_tpe(problem, bench, seconds):
    deadline, scores = time.monotonic() + seconds, []
    with contextlib.suppress(OutOfTimeError):
        for settings, score in run_rival(
            tpe_ignoring_crashes, problem, bench, 0, time_left=lambda: max(deadline - time.monotonic(), 1e-3)
        ):
            print(f"TPE trial {len(scores)}: {score or 0:,.0f} tok/s, {describe_settings(settings)}", flush=True)
            scores.append((score or 0, settings))
    return max(scores, key=lambda pair: pair[0])[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", default="--max-model-len 8192 --kv-cache-memory-bytes 6000000000")
    parser.add_argument("--budget", default="10m", help="autotune's")
    parser.add_argument("--pin", action="append", default=[])
    parser.add_argument("--out", default="studies/versus-tpe", help="a new folder for autotune's study")
    options = parser.parse_args()
    if Path(options.out).exists():
        parser.error(f"--out {options.out} exists, and a resumed study would not be timed whole")
    spec = StudySpec(
        model=options.model, args=options.flags, gpu=0, budget=options.budget, pin=options.pin, out=options.out, **LOAD
    )
    problem = plan_study(spec).problem
    with contextlib.closing(LocalBench(problem.deployment.install, {}, patience=300)) as bench:
        boot_and_measure(problem, bench, {}, 0)
        started = time.monotonic()
        ours = run_study(spec)
        seconds, changes = time.monotonic() - started, Store.open(ours.folder).load().best.settings
        print(
            f"autotune: {ours.best.score:,.0f} tok/s in {seconds / 60:.1f} min, {describe_settings(changes)}",
            flush=True,
        )
        winner = run_tpe(problem, bench, 3 * seconds)
        theirs = geometric_mean(boot_and_measure(problem, bench, winner, 10_000, repeats=REPEATS))
    print(f"TPE: {theirs:,.0f} tok/s in {3 * seconds / 60:.1f} min, {describe_settings(winner)}")
    print(f"autotune / TPE = {ours.best.score / theirs:.2f}")


if __name__ == "__main__":
    main()
