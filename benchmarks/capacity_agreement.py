"""A capacity study's winner under `vllm bench serve`, below and above the capacity that the study states."""

import argparse
import json
import math
import shlex
import tempfile
from pathlib import Path

import numpy as np

from autotune.launch.flags import render_flags
from autotune.report.result import Result
from autotune.study.storage.store import Store
from benchmarks.bench_agreement import output_of
from benchmarks.servers import serving


def latencies_ms(report, left_out):
    """By metric, without the first and the last `left_out` requests, which meet a server that fills or drains."""
    if errors := set(filter(None, report["errors"])):
        raise SystemExit(f"Requests of vllm bench serve failed: {errors.pop()}")
    timed = np.argsort(report["start_times"])[left_out:-left_out]
    ttft, tokens = (np.array(report[name])[timed] for name in ("ttfts", "output_lens"))
    decoding = np.array([sum(gaps) for gaps in report["itls"]])[timed]
    return {"ttft": 1000 * ttft, "tpot": 1000 * decoding / np.maximum(tokens - 1, 1), "e2e": 1000 * (ttft + decoding)}


def statistic(name, values):
    return values.mean() if name == "mean" else np.percentile(values, int(name[1:]))


def offer(vllm, endpoint, launch, workload, pace, requests, seed):
    with tempfile.TemporaryDirectory() as folder:
        output_of(
            f"{vllm} bench serve --base-url {endpoint.url} --model {shlex.quote(launch.model)} "
            f"--served-model-name {shlex.quote(endpoint.model)} --dataset-name random --num-prompts {requests} {pace} "
            f"--random-input-len {workload.prompt_tokens.high} --random-output-len {workload.output_tokens.high} "
            f"--ignore-eos --temperature 0 --seed {seed} --disable-tqdm "
            f"--save-result --save-detailed --result-dir {folder} --result-filename report.json"
        )
        return json.loads(Path(folder, "report.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.9, 1.2], help="of the stated capacity")
    parser.add_argument("--requests", type=int, default=200, help="the fewest that are timed")
    options = parser.parse_args()
    state = Store.open(options.study).load()
    result, objective, workload = Result(state), state.problem.objective, state.workload
    spans = workload.prompt_tokens, workload.output_tokens
    if objective.option != "capacity" or workload.rows or any(span.low != span.high for span in spans):
        raise SystemExit(f"{options.study} must be a capacity study with one prompt length and one output length.")
    if result.best is None or result.replicas(result.best) > 1:
        raise SystemExit(f"{options.study} must have a winner on one server.")
    launch, stated = result.launch(result.best), result.figures(result.best).score
    vllm, seen = shlex.join(launch.command or ["vllm"]), result.measurements(result.best)[0]
    print(f"The study states {objective.figure(stated)} {objective.unit}.")
    with serving(vllm, launch.model, shlex.join(render_flags(launch.args)), launch.env) as endpoint:
        for seed, share in enumerate(options.shares):
            if objective.kind == "users":
                load = in_flight = max((math.floor if share < 1 else math.ceil)(share * stated), 1)
                pace = f"--max-concurrency {load}"
            else:
                load = share * stated
                pace, in_flight = f"--request-rate {load}", math.ceil(2 * load * seen.e2e_ms.mean / 1000)
            timed = max(options.requests, 3 * in_flight)
            report = offer(vllm, endpoint, launch, workload, pace, timed + 2 * in_flight, seed)
            latencies = latencies_ms(report, in_flight)
            observed = {slo: statistic(slo.statistic, latencies[slo.metric]) for slo in objective.slos}
            outcome = "keeps" if all(ms <= slo.limit_ms for slo, ms in observed.items()) else "misses"
            figures = ", ".join(f"{ms:,.1f} ms for {slo}" for slo, ms in observed.items())
            print(f"At {share:.0%}, {load:.4g} {objective.unit}, it {outcome} the limits: {figures}", flush=True)


if __name__ == "__main__":
    main()
