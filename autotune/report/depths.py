"""Speed by depth: how long the first token takes, and how fast the rest come, as the context fills."""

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


def slow_at_depth(result: Result) -> str:
    """A sentence on where the winner is much slower than the baseline, deep inside the context. Empty if nowhere."""
    if result.best is None or result.reference is None or result.best is result.reference:
        return ""
    theirs = {each.depth: each for each in speed_by_depth(result, result.reference)}
    for ours in reversed(speed_by_depth(result, result.best)):
        if ours.depth < _LEAST_DEEP or (own := theirs.get(ours.depth)) is None:
            continue
        start = f"At a depth of {ours.depth:,} tokens it is much slower than your launch"
        before, after = own.tokens_per_second, ours.tokens_per_second
        if before and after and before > _MUCH_SLOWER * after:
            return f"{start}: it decodes {format_figure(after)} tok/s, against {format_figure(before)}."
        if ours.ttft_ms > _MUCH_SLOWER * own.ttft_ms:
            return f"{start}: its first token takes {ours.ttft_ms / 1000:.1f} s, against {own.ttft_ms / 1000:.1f} s."
    return ""
