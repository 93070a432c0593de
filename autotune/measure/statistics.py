"""How large a gain is, and how sure."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from autotune.record import Record

ASSUMED_BOOT_NOISE = 0.02
"""The spread between boots of one launch, for when one boot each cannot show it."""
ASSUMED_REPEAT_NOISE = 0.05
SMALLEST_GAIN = 0.01
"""A change must be surely worth at least this much, or the user's own launch stays."""

# Student's t for a two-sided 95% interval, by degrees of freedom.
_T95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


class Gain(Record):
    """Ratios to the baseline, where more than 1 is better."""

    ratio: float
    low: float
    high: float
    boots: int
    """Of each side. With one, the interval rests on the assumed spread between boots."""

    @property
    def proven(self) -> bool:
        return self.low > 1 + SMALLEST_GAIN


def estimate_gain(
    winner: Sequence[Sequence[float]], baseline: Sequence[Sequence[float]], boot_noise: float = 0
) -> Gain:
    """From the speeds measured in each boot of each side.

    A boot's mean is one observation, since its repeats share whatever was odd about that boot.
    `boot_noise` is any other evidence of the spread between boots, for when there is one boot each.
    """
    sides = [[[math.log(speed) for speed in boot] for boot in side] for side in (winner, baseline)]
    means = [[fmean(boot) for boot in side] for side in sides]
    difference = fmean(means[0]) - fmean(means[1])
    if (boots := min(map(len, sides))) > 1:
        freedom = sum(len(side) - 1 for side in means)
        pooled = sum(variance(side) * (len(side) - 1) for side in means) / freedom
        margin = _t95(freedom) * math.sqrt(pooled * sum(1 / len(side) for side in means))
    else:
        repeats = [boot for side in sides for boot in side if len(boot) > 1]
        freedom = sum(len(boot) - 1 for boot in repeats)
        noise = fmean(map(variance, repeats)) if repeats else ASSUMED_REPEAT_NOISE**2
        within = _t95(freedom or 100) * math.sqrt(sum(noise / len(side[0]) for side in sides))
        margin = math.hypot(within, 1.96 * max(boot_noise, ASSUMED_BOOT_NOISE) * math.sqrt(2))
    ratio, low, high = (math.exp(difference + shift) for shift in (0, -margin, margin))
    return Gain(ratio=ratio, low=low, high=high, boots=boots)


def _t95(freedom: int) -> float:
    return _T95[freedom - 1] if freedom <= len(_T95) else 1.96 + 2.6 / freedom
