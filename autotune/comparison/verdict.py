"""What B's gain over A means under a tolerance. docs/upgrading.md has the rule."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from autotune import priors
from autotune.comparison.sides import Pair, Side
from autotune.measure.statistics import Gain, Noise, estimate_gain
from autotune.study.decisions.findings import gain_over

Status = Literal["better", "no_worse", "worse", "failed", "inconclusive"]

_STORED_LUCK = 1.5
"""The number of standard errors by which a stored figure may have been too high."""


@dataclass(frozen=True)
class Verdict:
    status: Status
    gain: Gain | None = None
    """B over A, where more than 1 is better."""
    allowance: float = 0
    """The share by which B may be behind on top of the tolerance, since A's figures are from another day."""
    missed: str = ""
    """A limit that B misses and A keeps."""
    clear: bool = False
    """Whether more boots would leave the verdict as it is."""


def judge(pair: Pair) -> Verdict:
    a, b, objective = pair.a, pair.b, pair.b.state.problem.objective
    if b.failure:
        return Verdict("failed", clear=True)
    if not (a.boots and b.boots):
        return Verdict("inconclusive", clear=bool(a.failure))
    ours, theirs = (side.contender.speeds(objective, side.boots) for side in (b, a))
    noise, drift = Noise.of([ours, theirs]), 0.0
    if a.stored and not objective.exact_ratio(b.contender.trial, a.contender.trial):
        # No boot of today can narrow the stored figure's own doubt, so that joins the allowance, not the interval.
        gain = estimate_gain(ours, theirs, theirs_is_fixed=True)
        drift = max(priors.DAY_DRIFT, _STORED_LUCK * noise.spread / math.sqrt(len(a.boots)))
    else:
        gain = gain_over(b.contender, a.contender)
    floor = (1 - pair.tolerance) * math.exp(-drift)
    allowance, (missed, excess) = 1 - pair.tolerance - floor, _newly_missed(pair)
    if gain.high < floor:
        return Verdict("worse", gain, allowance, clear=gain.may_stop)
    if missed:
        surely = excess > noise.margin(len(b.boots))
        return Verdict("worse" if surely else "inconclusive", gain, allowance, missed, clear=surely)
    if a.failure or gain.low < floor:
        return Verdict("inconclusive", gain, allowance, clear=bool(a.failure))
    return Verdict("better" if gain.status == "proved" else "no_worse", gain, allowance, clear=gain.may_stop)


def _newly_missed(pair: Pair) -> tuple[str, float]:
    """The latency limit that B misses the most of those that A keeps, and the logarithm of its excess."""
    objective = pair.b.state.problem.objective

    def excess(side: Side, limit: str) -> float:
        return fmean(objective.violations(boot, None)[limit] for boot in side.boots)

    kept = (limit for limit in map(str, objective.slos) if excess(pair.a, limit) <= 0 < excess(pair.b, limit))
    return max(((limit, excess(pair.b, limit)) for limit in kept), key=lambda each: each[1], default=("", 0))
