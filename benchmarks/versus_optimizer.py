"""autotune against vllm-optimizer itself, on real CPU vLLM, with one space of 12 points and one workload.

autotune gets a third of vllm-optimizer's time as its budget. Winners that differ meet in a play-off.
"""

import argparse
import json
import os
import shlex
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from huggingface_hub import snapshot_download

import autotune
from autotune.engine.environment import QUIET_AND_LOCAL
from autotune.launch.flags import parse_flags, render_flags
from autotune.measure.load import LoadClient
from autotune.measure.statistics import estimate_gain
from autotune.measure.workload import Span, Workload
from benchmarks.servers import CPU_FLAGS, SMALL_MODEL, serving

SPACE = {"max-num-seqs": [2, 4, 8, 16], "max-num-batched-tokens": [32, 128, 512]}
LAUNCH = f"{CPU_FLAGS} --max-num-seqs 4 --max-num-batched-tokens 128"
WORKLOAD = Workload(prompt_tokens=Span(32, 32), output_tokens=Span(16, 16), concurrency=16, requests=16)


def run_optimizer(command, vllm, model, folder, repeats):
    load = {"dataset-name": "random", "random-input-len": 32, "random-output-len": 16, "num-prompts": 16}
    experiment = {
        "experiment": {"name": "versus", "output_dir": str(folder), "seed": 0},
        "server": {"model": model, "host": "127.0.0.1", "port": 18431, **parse_flags(["m", *shlex.split(LAUNCH)])[1]},
        "tune": {flag: {"values": values} for flag, values in SPACE.items()},
        "benchmark": {
            "engine": "vllm",
            "repeats": repeats,
            "runs": [{"name": "load", "args": load | {"max-concurrency": 16, "ignore-eos": True}}],
        },
        "optimization": {"maximize": "output_tokens_per_second", "sampler": "grid"},
    }
    (folder / "experiment.yaml").write_text(json.dumps(experiment))
    env = os.environ | QUIET_AND_LOCAL | {"PATH": f"{Path(vllm).parent}:{os.environ['PATH']}"}
    subprocess.run([command, "--config", folder / "experiment.yaml"], env=env, check=True)
    result = json.loads(min(folder.rglob("result.json"), key=lambda path: len(path.parts)).read_text())
    print("vllm-optimizer's best:", result["best"], flush=True)
    return {flag: value for flag, value in result["best"]["server_args"].items() if flag in SPACE}


def speeds_of_one_boot(vllm, model, changes):
    with (
        serving(vllm, model, shlex.join([*shlex.split(LAUNCH), *render_flags(changes)])) as endpoint,
        closing(LoadClient()) as client,
    ):
        return [client.measure([endpoint], WORKLOAD, seed).output_tokens_per_second for seed in range(7)][1:]


def play_off(vllm, model, ours, theirs):
    """Boots alternate, since a shared CPU drifts by more than close settings differ."""
    boots = {"ours": [], "theirs": []}
    for side, changes in [("ours", ours), ("theirs", theirs), ("theirs", theirs), ("ours", ours)] * 2:
        boots[side].append(speeds_of_one_boot(vllm, model, changes))
    gain = estimate_gain(boots["ours"], boots["theirs"])
    print(f"Play-off: autotune / vllm-optimizer = {gain.ratio:.2f}, 95% from {gain.low:.2f} to {gain.high:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", required=True, help="path of the vllm command")
    parser.add_argument("--optimizer", default="vllm-opt", help="it needs an environment of its own")
    parser.add_argument("--repeats", type=int, default=4, help="its measurements a boot; 4 is its default")
    options = parser.parse_args()
    model = snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        theirs = run_optimizer(options.optimizer, options.vllm, model, Path(scratch), options.repeats)
        their_seconds, started = time.monotonic() - started, time.monotonic()
        spec = autotune.StudySpec(
            model=model, args=LAUNCH, vllm=options.vllm, gpu="none", tune=SPACE, out=f"{scratch}/study",
            prompt_tokens=32, output_tokens=16, concurrency=16, requests=16, budget=f"{their_seconds / 3:.0f}s",
        )  # fmt: skip
        ours = {flag: value for flag, value in autotune.run_study(spec).best.args.items() if flag in SPACE}
        our_seconds = time.monotonic() - started
    print(f"vllm-optimizer: {their_seconds / 60:.1f} min, {theirs}")
    print(
        f"autotune, confirmation included: {our_seconds / 60:.1f} min ({our_seconds / their_seconds:.2f} "
        f"of that), {ours}",
        flush=True,
    )
    if ours != theirs:
        play_off(options.vllm, model, ours, theirs)


if __name__ == "__main__":
    main()
