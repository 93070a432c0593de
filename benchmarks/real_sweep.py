"""A sweep of three checkpoints and two workloads on real vLLM, which is killed once and then goes on.

The checkpoints are a small model, a copy whose weights are rounded to six bits, and a copy whose weights are cut off.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from autotune.study.storage.store import Store
from benchmarks.servers import CPU_FLAGS, SMALL_MODEL

ROUND = """
import sys
from safetensors.torch import load_file, save_file
weights = load_file(sys.argv[1])
for name, tensor in weights.items():
    if name.endswith("proj.weight"):
        step = tensor.float().abs().amax(1, keepdim=True) / 31
        weights[name] = ((tensor / step).round() * step).to(tensor.dtype)
save_file(weights, sys.argv[2], {"format": "pt"})
"""


def make_checkpoints(folder, python):
    original = snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    copies = [shutil.copytree(original, folder / name) for name in ("original", "rounded", "broken")]
    weights = [copy / "model.safetensors" for copy in copies]
    subprocess.run([python, "-c", ROUND, *weights[:2]], check=True)
    weights[2].open("r+b").truncate(2**20)
    return copies


def finished_trials(folder):
    states = {path.parent.name: Store.open(path.parent).load() for path in folder.glob("*/study.db")}
    return {(name, t.number, t.score) for name, state in states.items() for t in state.history.trials if t.score}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--budget", default="25m")
    parser.add_argument("--flags", default=f"{CPU_FLAGS} --max-model-len 512 --max-num-seqs 1")
    options = parser.parse_args()
    night, command = options.out / "night", [sys.executable, "-m", "autotune", "sweep"]
    command += make_checkpoints(options.out, options.vllm.with_name("python"))
    for name, prompt, output in (("short", 16, 16), ("long", 64, 8)):
        row = json.dumps({"input_length": prompt, "output_length": output})
        (options.out / f"{name}.jsonl").write_text(f"{row}\n" * 8)
        command += ["--workload", options.out / f"{name}.jsonl"]
    command += ["--vllm", options.vllm, "--out", night, "--budget", options.budget, "--concurrency", "8"]
    command += ["--tune", "max-num-seqs=1,8", "--", *shlex.split(options.flags)]
    with subprocess.Popen(command) as first:
        while len(before := finished_trials(night)) < 3 and first.poll() is None:
            time.sleep(10)
        first.kill()
    print(f"Killed after {len(before)} trials.", flush=True)
    code = subprocess.run(command).returncode
    print(f"It exits with {code}, and has kept {len(before & finished_trials(night))} of those trials.")


if __name__ == "__main__":
    main()
