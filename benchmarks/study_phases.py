"""Where a stored study's time went, beside the least that it could have taken."""

import argparse
from collections import Counter
from pathlib import Path

from autotune.study.storage.store import Store
from autotune.units import format_seconds


def phase_of(boot, state):
    if boot.proposal.slices:
        return "Survey"
    if not boot.searches:
        return "Confirmation"
    return "Baseline" if boot.number <= state.history.reference.boot else "Search"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    state = Store.open(parser.parse_args().study).load()
    boots, whole, booting, count = list(state.history.boots.values()), Counter(), Counter(), Counter()
    for boot in boots:
        phase = phase_of(boot, state)
        whole[phase] += boot.seconds or 0
        booting[phase] += boot.boot_seconds
        count[phase] += 1
    print("| Phase | Boots | Time | Of that, booting |\n|---|---|---|---|")
    print(f"| Reading vLLM's flags, and deciding | | {format_seconds(state.progress.spent - whole.total())} | |")
    for phase, seconds in whole.items():
        print(f"| {phase} | {count[phase]} | {format_seconds(seconds)} | {format_seconds(booting[phase])} |")
    searched = [boot.seconds for boot in boots if phase_of(boot, state) == "Search"]
    own = state.best and state.history.boots[state.best.boot]
    winning = own.seconds if own and phase_of(own, state) == "Search" else min(searched, default=0)
    least = whole["Baseline"] + winning + whole["Confirmation"]
    print(f"| All | {len(boots)} | {format_seconds(state.progress.spent)} | |")
    print(f"| The least: baseline, one boot of the winner, confirmation | | {format_seconds(least)} | |")


if __name__ == "__main__":
    main()
