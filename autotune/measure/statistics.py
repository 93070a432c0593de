"""How large a gain is, and how sure.

The logarithm of the true ratio is taken to follow one Student's t distribution. The interval is its middle 95%, and the
chance is its share above a ratio of 1.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, variance
from typing import Literal

from scipy.special import ndtri, stdtr, stdtrit

from autotune import priors
from autotune.record import Record

SMALLEST_GAIN = 0.01
"""A gain is proved only if it is surely this large."""
_SMALLEST_GAIN_OF_ONE_PAIR = 0.15
"""The same after one boot a side, which shows nothing of the noise. That may be several times what is assumed."""
NEGLIGIBLE_GAIN = 0.05
"""A gain that is not proved, and is surely below this, counts as none."""
LIKELY = 0.95
"""The chance from which a gain is called likely."""
_MOST_BOOTS = 20

Speeds = Sequence[Sequence[float]]
"""The speeds that one launch was measured at, boot by boot."""
Status = Literal["proved", "likely", "no_gain", "inconclusive"]


class Gain(Record):
    """The ratio of one launch to another, where more than 1 is better, with its 95% interval."""

    ratio: float
    low: float
    high: float
    chance: float
    """The probability that the true ratio is above 1."""
    boots: int
    """The number of plain boots of each side. With none, boots of the search stand in, and nothing is proved."""

    @classmethod
    def exactly(cls, ratio: float) -> "Gain":
        """A gain without noise, such as that of a context."""
        return cls(ratio=ratio, low=ratio, high=ratio, chance=ratio > 1, boots=1)

    @property
    def is_exact(self) -> bool:
        return self.low == self.high

    @property
    def status(self) -> Status:
        least = SMALLEST_GAIN if self.boots > 1 or self.is_exact else _SMALLEST_GAIN_OF_ONE_PAIR
        if self.boots and self.low > 1 + least:
            return "proved"
        if self.high < 1 + NEGLIGIBLE_GAIN:
            return "no_gain"
        return "likely" if self.chance >= LIKELY else "inconclusive"

    @property
    def may_stop(self) -> bool:
        """Whether there are enough boots to stop at. One pair shows no noise, so it takes a twofold difference."""
        return self.is_exact or self.boots > 1 or (self.boots == 1 and not 0.5 < self.ratio < 2)


class Noise(Record):
    """The standard deviation of the logarithm of a boot's mean speed, with its degrees of freedom."""

    spread: float
    freedom: int

    @classmethod
    def of(cls, launches: Iterable[Speeds]) -> "Noise":
        """The noise pooled over the prior and the launches that were booted more than once."""
        repeated = [_boot_means(boots) for boots in launches if len(boots) > 1]
        freedom = int(priors.BOOT_NOISE_WEIGHT) + sum(len(means) - 1 for means in repeated)
        squares = sum(variance(means) * (len(means) - 1) for means in repeated)
        return cls(
            spread=math.sqrt((squares + int(priors.BOOT_NOISE_WEIGHT) * priors.BOOT_NOISE**2) / freedom),
            freedom=freedom,
        )

    def error(self, boots: int, other_boots: float = math.inf) -> float:
        """The standard error of the difference between two launches, or of one launch against a fixed figure.

        The result is looked at after each pair of boots, and each look is a chance to be fooled. So the error is
        widened with the number of looks, to about Pocock's boundary.
        """
        looks = min(boots, other_boots)
        widening = ndtri(0.025 / looks ** (2 / 3)) / ndtri(0.025)
        return float(widening * self.spread * math.sqrt(1 / boots + 1 / other_boots))

    def margin(self, boots: int, other_boots: float = math.inf) -> float:
        """Half the width of the 95% interval of that difference."""
        return float(stdtrit(self.freedom, 0.975) * self.error(boots, other_boots))


def estimate_gain(ours: Speeds, theirs: Speeds, noise: Noise | None = None, theirs_is_fixed: bool = False) -> Gain:
    """Our speed over theirs. A boot's mean is one observation, since its repeats share whatever was odd about it.

    `noise` replaces what these boots show, where they are too few. With `theirs_is_fixed`, only our side has a doubt.
    """
    noise = noise or Noise.of([ours, theirs])
    repeats = [variance(map(math.log, boot)) / len(boot) for boot in (*ours, *theirs) if len(boot) > 1]
    # Boots cannot agree better than their own repeats allow.
    noise = noise.but(spread=max(noise.spread, math.sqrt(fmean(repeats or [0]))))
    difference = fmean(_boot_means(ours)) - fmean(_boot_means(theirs))
    counts = len(ours), math.inf if theirs_is_fixed else len(theirs)
    ratio, low, high = (math.exp(difference + side * noise.margin(*counts)) for side in (0, -1, 1))
    chance = float(stdtr(noise.freedom, difference / noise.error(*counts)))
    return Gain(ratio=ratio, low=low, high=high, chance=chance, boots=int(min(counts)))


def boots_to_settle(ratio: float, noise: Noise) -> int:
    """The boots of each side after which a gain of this size should be proved, or be shown to be negligible."""
    distance = max(math.log(ratio / (1 + SMALLEST_GAIN)), math.log((1 + NEGLIGIBLE_GAIN) / ratio))
    for boots in range(1, _MOST_BOOTS):
        # With room for the estimate to move, or half of such plans would fall short.
        if 1.25 * noise.but(freedom=max(noise.freedom, 2 * boots)).margin(boots, boots) < distance:
            return boots
    return _MOST_BOOTS


def _boot_means(boots: Speeds) -> list[float]:
    return [fmean(map(math.log, boot)) for boot in boots]
