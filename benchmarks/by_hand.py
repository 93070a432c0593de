"""A study's export against launches that were written by hand."""

import argparse
import json
import sys
from pathlib import Path

from autotune.engine import knobs
from autotune.study.storage.store import Store
from benchmarks.shared_card import compare_launches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument(
        "launches", nargs="+", type=json.loads, help="changes to the study's launch as JSON, with any repair"
    )
    parser.add_argument("--cache-bytes", type=float, help="measure them side by side, each with a cache of this size")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    state = Store.open(options.study).load()
    launches = {"The export": state.best.settings if state.best else {}}
    launches |= {f"By hand {number}": settings for number, settings in enumerate(options.launches, 1)}
    cache = {knobs.KV_BYTES: int(options.cache_bytes)} if options.cache_bytes else {}
    compare_launches(state, {name: settings | cache for name, settings in launches.items()}, side_by_side=bool(cache))


if __name__ == "__main__":
    main()
