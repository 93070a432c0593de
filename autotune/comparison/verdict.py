"""Whether B is worse than A, and which of them to boot next. docs/upgrading.md has the method."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from autotune import priors
from autotune.comparison.sides import Pair, Side
from autotune.measure.statistics import Gain, Noise, estimate_gain

Status = Literal["better", "no_worse", "worse", "failed", "inconclusive"]

_EARLY_MARGIN = 1.25
"""Every look at the data is a chance to be fooled, so stopping early needs an interval that is so much wider."""
_FIRST_PAIR_MARGIN = 3
"""After one boot a side the host's noise is a mere guess, and one of the two ran on cold caches."""
_STORED_LUCK = 1.5
"""The stored figure may have been so many standard errors too high."""
_MOST_BOOTS = 40


@dataclass(frozen=True)
class Verdict:
    status: Status
    gain: Gain | None = None
    """It is B over A, and more than 1 is better."""
    allowance: float = 0
    """B may be behind by this share more than the tolerance, since A's figures are from another day."""
    missed: str = ""
    """B misses this limit, and A keeps it."""
    clear: bool = False
    """More boots would not change it."""


def judge(pair: Pair) -> Verdict:
    a, b = pair.a, pair.b
    if b.failure:
        return Verdict("failed", clear=True)
    if a.failure:
        return Verdict("better" if b.boots else "inconclusive", clear=bool(b.boots))
    if not (a.trial and b.trial and a.boots and b.boots):
        return Verdict("inconclusive")
    noise, gain, drift = Noise.of([a.speeds, b.speeds]), estimate_gain(b.speeds, a.speeds), 0.0
    if exact := b.state.problem.objective.exact_ratio(b.trial, a.trial):
        gain = gain.but(ratio=exact, low=exact, high=exact)
    elif a.stored:
        # No boot of today can narrow the stored figure's own doubt, so that joins the allowance, not the interval.
        gain = _widened(gain, math.sqrt(len(a.boots) / (len(a.boots) + len(b.boots)))).but(boots=len(b.boots))
        drift = max(priors.DAY_DRIFT, _STORED_LUCK * noise.spread / math.sqrt(len(a.boots)))
    floor = (1 - pair.tolerance) * math.exp(-drift)
    status, allowance = _status(gain, floor), 1 - pair.tolerance - floor
    missed, excess = _newly_missed(pair)
    if missed and status != "worse":
        surely = excess > noise.margin(len(b.boots), 10**6)
        return Verdict("worse" if surely else "inconclusive", gain, allowance, missed, clear=surely)
    margin = _EARLY_MARGIN if len(b.boots) > 1 else _FIRST_PAIR_MARGIN
    return Verdict(status, gain, allowance, clear=_status(_widened(gain, margin), floor) != "inconclusive")


def next_side(pair: Pair, seconds_left: float, booted: set[str]) -> Side | None:
    """The order is ABBA, so that a steady drift weighs on both alike. `booted` names those that this run has tried."""
    if seconds_left <= 0 or pair.b.refusal:
        return None
    sides = [side for side in pair.to_boot if not side.refusal]
    # The user may have mended what failed in the last run.
    if again := next((side for side in sides if side.failure and side.name not in booted), None):
        return again
    sides = [side for side in sides if not side.failure]
    counts = [len(side.boots) for side in sides]
    if pair.b.failure or len(set(counts)) > 1:
        return None if pair.b.failure else sides[counts.index(min(counts))]
    if counts[0] == 0:
        return sides[0]
    needed = sum(min(boot.seconds or 0 for boot in side.boots) for side in sides)
    if judge(pair).clear or needed > seconds_left or sum(counts) >= _MOST_BOOTS * len(sides):
        return None
    return sides[-1] if counts[0] % 2 else sides[0]


def _status(gain: Gain, floor: float) -> Status:
    if gain.low >= floor:
        return "better" if gain.proven else "no_worse"
    return "worse" if gain.high < floor else "inconclusive"


def _widened(gain: Gain, factor: float) -> Gain:
    margin = (gain.high / gain.ratio) ** factor
    return gain.but(low=gain.ratio / margin, high=gain.ratio * margin)


def _newly_missed(pair: Pair) -> tuple[str, float]:
    """The latency limit that B misses the most of those that A keeps, and the logarithm of its excess."""
    objective = pair.b.state.problem.objective

    def excess(side: Side, limit: str) -> float:
        return fmean(objective.violations(boot, None)[limit] for boot in side.boots)

    kept = (limit for limit in map(str, objective.slos) if excess(pair.a, limit) <= 0 < excess(pair.b, limit))
    return max(((limit, excess(pair.b, limit)) for limit in kept), key=lambda each: each[1], default=("", 0))
