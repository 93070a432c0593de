"""Speed by depth: how long the first token takes, and how fast the rest come, as the context fills."""

import math
from typing import NamedTuple

from autotune.report.result import Result
from autotune.search.history import Trial
from autotune.units import format_figure

_MUCH_SLOWER = 1.3
"""The ratio of two single requests' times that noise does not explain."""
_LEAST_DEEP = 4096


class AtDepth(NamedTuple):
    depth: int
    ttft_ms: float
    tokens_per_second: float | None
    """None where the model ended its answer at once."""


def speed_by_depth(result: Result, trial: Trial) -> list[AtDepth]:
    timed = sorted(result.history.by_depth(trial).items())
    return [AtDepth(depth, m.ttft_ms.p50, m.stream_speed if m.tpot_ms.p50 else None) for depth, m in timed]


def depth_table(result: Result, sides: dict[str, Trial]) -> list[tuple[str, ...]]:
    """A row for each depth, with the first token and the decoding speed of each launch. Empty if none was timed."""
    timed = [{each.depth: each for each in speed_by_depth(result, trial)} for trial in sides.values()]

    def cell(at: AtDepth | None) -> str:
        speed = f", {format_figure(at.tokens_per_second)} tok/s" if at and at.tokens_per_second else ""
        return f"{format_figure(at.ttft_ms)} ms{speed}" if at else "-"

    rows = [(f"{depth:,}", *(cell(side.get(depth)) for side in timed)) for depth in sorted(set().union(*timed))]
    return [("prompt tokens", *sides), *rows] if rows else []


def much_slower(result: Result, trial: Trial) -> tuple[AtDepth, AtDepth] | None:
    """The baseline and the trial at the deepest point that both have, if the trial is much slower there.

    A loss that is gone again further down is a hitch in a single request.
    """
    theirs = {each.depth: each for each in speed_by_depth(result, result.reference)} if result.reference else {}
    deep = (each for each in speed_by_depth(result, trial) if each.depth in theirs and each.depth >= _LEAST_DEEP)
    pairs = [(theirs[ours.depth], ours) for ours in deep]
    decoding = [pair for pair in pairs if all(side.tokens_per_second for side in pair)]
    slower = [pair for pair in decoding[-1:] if decodes_slower(*pair)]
    slower += [(own, ours) for own, ours in pairs[-1:] if ours.ttft_ms > _MUCH_SLOWER * own.ttft_ms]
    return next(iter(slower), None)


def decodes_slower(before: AtDepth, after: AtDepth) -> bool:
    return (before.tokens_per_second or 0) > _MUCH_SLOWER * (after.tokens_per_second or math.inf)


def slow_at_depth(result: Result) -> str:
    """A sentence on where the winner is much slower than the baseline, deep inside the context. Empty if nowhere."""
    if not (slower := result.best and much_slower(result, result.best)):
        return ""
    own, ours = slower
    start = f"At a depth of {ours.depth:,} tokens it is much slower than your launch"
    if decodes_slower(own, ours):
        before, after = (format_figure(each.tokens_per_second or 0) for each in slower)
        return f"{start}: it decodes {after} tok/s, against {before}."
    return f"{start}: its first token takes {ours.ttft_ms / 1000:.1f} s, against {own.ttft_ms / 1000:.1f} s."
