"""autotune against `vllm bench sweep serve` on one machine. Each starts with only the baseline compiled.

The sweep runs first, and the study must end in half of its time. Their launches are then booted and measured alike.
"""

import argparse
import itertools
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from operator import itemgetter
from pathlib import Path
from statistics import fmean

from autotune.engine.environment import QUIET_AND_LOCAL
from autotune.search.history import History
from autotune.search.search import Search
from autotune.search.space import describe_settings
from autotune.study.storage.store import Store
from autotune.units import format_seconds
from benchmarks.servers import serving
from benchmarks.shared_card import compare_launches

GRID = {"kv-cache-dtype": ["auto", "fp8"], "max-num-seqs": [128, 256], "max-num-batched-tokens": [2048, 8192]}
CACHES = "VLLM_CACHE_ROOT TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR FLASHINFER_WORKSPACE_BASE CUDA_CACHE_PATH"
MOST_OVERRUN = 1.1
"""A study ends within this multiple of its budget."""


def timed(command, log):
    """The exit code says little: a study may export nothing, and the sweep's closing table needs pandas."""
    began = time.monotonic()
    with log.open("w") as file:
        subprocess.run(command, stdout=file, stderr=file, env=os.environ | QUIET_AND_LOCAL, check=False)
    return time.monotonic() - began


def run_sweep(options):
    """Its seconds, and the settings of its best point."""
    requests, prompt, output, users = re.findall(r"\d+", options.shape)
    points = [dict(zip(options.grid, values, strict=True)) for values in itertools.product(*options.grid.values())]
    (params := options.out / "points.json").write_text(json.dumps(points))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"--host 127.0.0.1 --port {free.getsockname()[1]}"
    bench = (
        f"{options.vllm} bench serve --model {options.model} {address} --dataset-name random --num-prompts {requests} "
        f"--random-input-len {prompt} --random-output-len {output} --max-concurrency {users} --ignore-eos"
    )
    command = [options.vllm, "bench", "sweep", "serve", "--bench-cmd", bench, "--serve-params", str(params)]
    command += ["--serve-cmd", f"{options.vllm} serve {options.model} {address} {options.flags}"]
    command += ["--num-runs", str(options.runs), "--output-dir", str(options.out / "sweep")]
    seconds = timed(command, options.out / "sweep.log")
    results = [json.loads(path.read_text()) for path in (options.out / "sweep").rglob("summary.json")]
    if len(results) < len(points):
        raise SystemExit(f"The sweep measured {len(results)} of {len(points)} points. See {options.out}/sweep.log.")
    speeds = [(fmean(run["output_throughput"] for run in runs), runs[0]) for runs in results]
    ranked = [(speed, {name: run[name] for name in options.grid}) for speed, run in sorted(speeds, key=itemgetter(0))]
    for speed, settings in ranked:
        print(f"The sweep measured {speed:,.0f} tok/s with {describe_settings(settings)}.")
    return seconds, ranked[-1][1]


def run_study(options, budget):
    """Its seconds, and its state."""
    names = "--requests", "--prompt-tokens", "--output-tokens", "--concurrency"
    command = [sys.executable, "-m", "autotune", "run", options.model, "--vllm", options.vllm]
    command += itertools.chain(*zip(names, re.findall(r"\d+", options.shape), strict=True))
    command += ["--pin", "kv-cache-memory-bytes", "--budget", f"{budget:.0f}s", "--out", str(options.out / "study")]
    seconds = timed([*command, "--", *shlex.split(options.flags)], options.out / "study.log")
    return seconds, Store.open(options.out / "study").load()


def leaders(state, seconds):
    """Each new leader's settings, by when its trial ended in a study on one GPU that took `seconds` in all."""
    history, boots, found = History(), list(state.history.boots.values()), {}
    as_first_seen = {trial.number: trial for trial in (*state.history.trials, *state.history.overruled.values())}
    costs = Search(state.problem, state.history).update(state.search_workload, state.pace).costs
    for trial in as_first_seen.values():
        history.add_trial(trial)
        if trial.boot is None or not history.reference:
            continue
        for boot in boots[: trial.boot + 1]:
            history.put_boot(boot)
        leader = Search(state.problem, history).update(state.search_workload, state.pace).posterior.ranked[0]
        into_boot = trial.gpu_seconds - sum(boot.seconds or 0 for boot in boots[: trial.boot])
        # Python's start and end are not on the study's clock. Both count against it here.
        found.setdefault(leader.number, seconds - state.progress.spent + boots[trial.boot].started + into_boot)
    return {at: costs.plain_settings(state.history.trials[number]) for number, at in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", required=True, help="with a fixed cache, and so that a quarter of the GPU is enough")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--shape", default="192x512/128@192", help="requests x prompt / output @ concurrency")
    parser.add_argument("--grid", type=json.loads, default=GRID, help="the values of each flag of the sweep, as JSON")
    parser.add_argument("--runs", type=int, default=1, help="the sweep's measurements of each point")
    options = parser.parse_args()
    options.out = options.out.absolute()
    sys.stdout.reconfigure(line_buffering=True)
    caches, saved = options.out / "caches", options.out / "caches-of-the-baseline"
    caches.mkdir(parents=True)
    os.environ |= {name: str(caches / name.lower()) for name in CACHES.split()}
    with serving(options.vllm, options.model, options.flags):
        pass
    shutil.copytree(caches, saved)

    theirs, their_best = run_sweep(options)
    print(f"The sweep took {format_seconds(theirs)}.")
    # Compiled code refers to its own paths, so the baseline's caches go back to the same place.
    swept = caches.rename(options.out / "caches-of-the-sweep")
    saved.rename(caches)
    ours, state = run_study(options, theirs / 2 / MOST_OVERRUN)
    print(f"The study took {ours / theirs:.2f} of that time, and ended {state.progress.verdict.status}.")
    in_time = {}
    for at, settings in leaders(state, ours).items():
        print(f"From {at / theirs:.2f} of that time, it was led by {describe_settings(settings)}.")
        in_time = settings if at <= theirs / 4 else in_time

    shutil.copytree(swept, caches, dirs_exist_ok=True)
    launches = {"The sweep's best": their_best, "The leader at a quarter of its time": in_time}
    launches["The export"] = state.best.settings if state.best else {}
    compare_launches(state, launches)


if __name__ == "__main__":
    main()
