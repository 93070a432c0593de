"""`autotune bench` against `vllm bench serve`, in turns on one real server."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from statistics import fmean

from autotune.engine.environment import QUIET_AND_LOCAL
from benchmarks.servers import CPU_FLAGS, SMALL_MODEL, serving


def output_of(command):
    done = subprocess.run(shlex.split(command), capture_output=True, text=True, env=os.environ | QUIET_AND_LOCAL)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--flags", default=CPU_FLAGS)
    parser.add_argument("--shape", default="32x32/32@8", help="requests x prompt / output @ concurrency")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    requests, prompt, output, concurrency = re.findall(r"\d+", options.shape)
    ours, theirs = [], []
    with serving(options.vllm, options.model, options.flags) as endpoint:
        for seed in range(options.rounds):
            load = (
                f"--requests {requests} --prompt-tokens {prompt} --output-tokens {output} --concurrency {concurrency}"
            )
            measured = output_of(f"{sys.executable} -m autotune bench --url {endpoint.url} {load} --json")
            ours.append(json.loads(measured)["output_tokens_per_second"])
            report = output_of(
                f"{options.vllm} bench serve --base-url {endpoint.url} --model {options.model} --dataset-name random "
                f"--num-prompts {requests} --random-input-len {prompt} --random-output-len {output} "
                f"--max-concurrency {concurrency} --ignore-eos --temperature 0 --seed {seed} --disable-tqdm"
            )
            theirs.append(float(re.search(r"Output token throughput \(tok/s\): +([\d.]+)", report)[1]))
            print(f"autotune bench {ours[-1]:,.1f} tok/s, vllm bench serve {theirs[-1]:,.1f} tok/s", flush=True)
    print(f"{options.shape}: autotune / vllm = {fmean(ours) / fmean(theirs):.3f}")


if __name__ == "__main__":
    main()
