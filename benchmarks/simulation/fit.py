"""Fitting the step costs to recorded runs of an 8B FP8 model. Run it to see the error on runs left out."""

import functools
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from autotune.launch.flags import parse_flags
from benchmarks.simulation.physics import Costs, Setup, load_seconds

RECORDED = Path(__file__).parents[1] / "recorded"
_START = Costs(
    weights=4,
    token=0.015,
    cache=0.04,
    stream=0.02,
    request=1,
    piecewise=10,
    launch=25,
    eager=45,
    marlin=2.2,
    preemption=0.03,
)


def recorded_runs(card):
    """Each distinct setup and load, with its mean throughput."""
    rows = [json.loads(line) for line in (RECORDED / f"{card}.jsonl").read_text().splitlines()]
    boots = {row["boot"]: row for row in rows if "boot" in row and row["model"] == "dense-8b-fp8"}
    runs = defaultdict(list)
    for row in (row for row in rows if row.get("load") in boots):
        boot = boots[row["load"]]
        args = parse_flags(["model", *boot["args"].split()])[1]
        seqs, tokens = args.get("max-num-seqs", 1024), args.get("max-num-batched-tokens", 8192)
        compiled = not args.get("enforce-eager")
        graphs = min(args.get("max-cudagraph-capture-size", min(2 * seqs, 512)), tokens) * compiled
        limits = row.get("seqs", seqs), row.get("tokens", tokens)
        kernels = args.get("kv-cache-dtype") == "fp8", args.get("linear-backend") == "marlin"
        load = tuple(map(int, row["shape"].replace("x", " ").replace("/", " ").replace("@", " ").split()))
        runs[Setup(*limits, graphs, graphs, compiled, boot["kv_tokens"], *kernels), load].append(row["tok_s"])
    return [(setup, load, np.mean(speeds)) for (setup, load), speeds in runs.items()]


def errors(costs, runs):
    return np.log([load[0] * load[2] / load_seconds(costs, setup, *load) / speed for setup, load, speed in runs])


def fit(runs):
    """Gauss-Newton on the logarithms, held gently to the start where the runs say nothing."""
    start = point = np.log(_START)

    def residuals(logs):
        return np.concatenate([errors(Costs(*np.exp(logs)), runs), 0.08 * (logs - start)])

    for _ in range(40):
        here = residuals(point)
        slopes = np.array([(residuals(point + nudge) - here) / 0.01 for nudge in 0.01 * np.eye(len(point))]).T
        point = point - 0.5 * np.linalg.lstsq(slopes, here)[0]
    return Costs(*map(float, np.exp(point)))


@functools.cache
def fitted(card):
    return fit(recorded_runs(card))


def held_out_errors(card, folds=4):
    runs = recorded_runs(card)
    parts = [(runs[fold::folds], [run for i, run in enumerate(runs) if i % folds != fold]) for fold in range(folds)]
    return np.abs(np.expm1(np.concatenate([errors(fit(rest), held) for held, rest in parts])))


if __name__ == "__main__":
    for name in ("h100", "h200"):
        missed = held_out_errors(name)
        print(
            f"{name}: {len(missed)} runs, each left out of the fit: median error {np.median(missed):.1%}, "
            f"worst {missed.max():.1%}"
        )
        print("   ", {field: round(value, 4) for field, value in fitted(name)._asdict().items()})
