"""How large a gain is, and how sure."""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, variance

from autotune import priors
from autotune.record import Record

SMALLEST_GAIN = 0.01
"""A gain is proved only if it is surely this large."""
_SMALLEST_GAIN_OF_ONE_PAIR = 0.15
"""One boot of each side shows nothing of the noise between boots, which may be several times what is assumed."""
NEGLIGIBLE_GAIN = 0.05
"""A gain that is not proved, and is surely below this, counts as none."""
_MOST_BOOTS = 20

# Student's t for a two-sided 95% interval, by degrees of freedom.
_T95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)

Speeds = Sequence[Sequence[float]]
"""The speeds that one launch was measured at, boot by boot."""


class Gain(Record):
    """A ratio to the baseline, where more than 1 is better, with its 95% interval."""

    ratio: float
    low: float
    high: float
    boots: int
    """The plain boots of each side. With none, boots of the search stand in, and nothing is proved."""

    @property
    def proven(self) -> bool:
        least = SMALLEST_GAIN if self.boots > 1 or self.low == self.high else _SMALLEST_GAIN_OF_ONE_PAIR
        return self.boots > 0 and self.low > 1 + least

    @property
    def negligible(self) -> bool:
        return not self.proven and self.high < 1 + NEGLIGIBLE_GAIN

    @property
    def chance(self) -> float:
        """The probability that the true ratio is above 1."""
        if self.low == self.high:
            return float(self.ratio > 1)
        return NormalDist().cdf(1.96 * math.log(self.ratio) / math.log(self.high / self.ratio))


class Noise(Record):
    """The standard deviation of the logarithm of a boot's mean speed."""

    spread: float
    freedom: int

    @classmethod
    def of(cls, launches: Iterable[Speeds]) -> "Noise":
        """Pooled over the launches that were booted more than once."""
        repeated = [_boot_means(boots) for boots in launches if len(boots) > 1]
        freedom = int(priors.BOOT_NOISE_WEIGHT) + sum(len(means) - 1 for means in repeated)
        squares = sum(variance(means) * (len(means) - 1) for means in repeated)
        return cls(
            spread=math.sqrt((squares + int(priors.BOOT_NOISE_WEIGHT) * priors.BOOT_NOISE**2) / freedom),
            freedom=freedom,
        )

    def margin(self, boots: int, other_boots: int) -> float:
        """Half the 95% interval of a difference between two launches."""
        t95 = _T95[self.freedom - 1] if self.freedom <= len(_T95) else 1.96 + 2.6 / self.freedom
        return t95 * self.spread * math.sqrt(1 / boots + 1 / other_boots)


def estimate_gain(winner: Speeds, baseline: Speeds, noise: Noise | None = None) -> Gain:
    """A boot's mean is one observation, since its repeats share whatever was odd about that boot.

    `noise` stands in for what these boots themselves show, where they are too few to show it.
    """
    noise = noise or Noise.of([winner, baseline])
    repeats = [variance(map(math.log, boot)) / len(boot) for boot in (*winner, *baseline) if len(boot) > 1]
    # Boots cannot agree better than their own repeats allow.
    noise = noise.but(spread=max(noise.spread, math.sqrt(fmean(repeats or [0]))))
    difference = fmean(_boot_means(winner)) - fmean(_boot_means(baseline))
    margin = noise.margin(len(winner), len(baseline))
    ratio, low, high = (math.exp(difference + shift) for shift in (0, -margin, margin))
    return Gain(ratio=ratio, low=low, high=high, boots=min(len(winner), len(baseline)))


def boots_to_settle(ratio: float, noise: Noise) -> int:
    """The boots of each side after which a gain of this size should be proved, or be shown to be negligible."""
    distance = max(math.log(ratio / (1 + SMALLEST_GAIN)), math.log((1 + NEGLIGIBLE_GAIN) / ratio))
    for boots in range(1, _MOST_BOOTS):
        # With room for the estimate to move, or half of such plans would fall short.
        if 1.4 * noise.but(freedom=max(noise.freedom, 2 * boots)).margin(boots, boots) < distance:
            return boots
    return _MOST_BOOTS


def _boot_means(boots: Speeds) -> list[float]:
    return [fmean(map(math.log, boot)) for boot in boots]
