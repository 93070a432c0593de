"""autotune against one-boot-a-trial TPE on a real GPU, with the same space and workload.

autotune runs first, on cold caches, with a third of the rival's minutes. The rival then finds whatever
autotune compiled. Its winner is measured again on a fresh boot, outside its minutes.
"""

import argparse
import contextlib
import tempfile
import time

import autotune
from autotune.execution.bench import OutOfTimeError
from autotune.execution.local import LocalBench
from autotune.study.store import Store
from benchmarks.rivals import measure_once, run_rival, tpe_ignoring_crashes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", default="--max-model-len 8192 --kv-cache-memory-bytes 6000000000")
    parser.add_argument("--minutes", type=float, default=30, help="the rival's")
    parser.add_argument("--space")
    options = parser.parse_args()
    load = {"prompt_tokens": 512, "output_tokens": 128, "concurrency": 192, "requests": 192}
    with tempfile.TemporaryDirectory() as scratch:
        budget = f"{options.minutes * 20:.0f}s"
        spec = autotune.StudySpec(
            model=options.model, args=options.flags, space=options.space, gpu=0, budget=budget, out=scratch, **load
        )
        ours = autotune.run_study(spec)
        state = Store.open(ours.folder).load()
    print(f"autotune: {ours.best.score:,.0f} tok/s in {state.progress.spent / 60:.1f} min, {state.best.settings}")

    problem, scores = state.problem, []
    deadline = time.monotonic() + options.minutes * 60
    with contextlib.closing(LocalBench(problem.deployment.install, {}, patience=300)) as bench:
        with contextlib.suppress(OutOfTimeError):
            for settings, score in run_rival(
                tpe_ignoring_crashes, problem, bench, 0, time_left=lambda: max(deadline - time.monotonic(), 1e-3)
            ):
                print(f"TPE trial {len(scores)}: {score}, {settings}", flush=True)
                scores.append((score or 0, settings))
        winner = max(scores, key=lambda pair: pair[0])[1]
        theirs = measure_once(problem, bench, winner, len(scores))
    print(f"TPE: {theirs:,.0f} tok/s in {options.minutes:g} min, {winner}")
    print(f"autotune / TPE = {ours.best.score / theirs:.2f}")


if __name__ == "__main__":
    main()
