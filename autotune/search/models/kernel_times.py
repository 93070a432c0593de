"""The survey's predictions as the surrogate takes them: a shift of its mean, and what doubt remains.

That is what an observation with the survey's error would leave. Entered as such, one very slow kernel would make the
surrogate distrust all its priors.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from autotune import priors
from autotune.engine import knobs
from autotune.engine.kernels import KERNEL_KNOBS
from autotune.search.history import Profile
from autotune.search.models.host_limit import is_host_bound, speed_gain, waiting_share


class Known(NamedTuple):
    gain: float
    doubts: tuple[float, ...]
    knobs: frozenset[str]
    """The knobs whose values the survey has timed."""
    host_bound: bool


@dataclass
class KernelTimes:
    choice_knobs: list[str]
    profiles: dict[bool, Profile] = field(default_factory=dict)
    """The latest profile with CUDA graphs, and the latest without."""
    batch: int = 1
    _times: dict[tuple[str, tuple[str, ...]], float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._of_host = [name for name in self.choice_knobs if knobs.spec_of(name).helps_host]
        self._families: dict[str, list[str]] = {}
        for name in self.choice_knobs:
            if family := knobs.spec_of(name).family:
                self._families.setdefault(family, []).append(name)

    def add(self, family: str, chosen: dict[str, str], gpu_time: float) -> None:
        self._times[self._key(family, chosen)] = gpu_time

    def of(self, chosen: dict[str, str], batch: float, graphed: bool) -> Known:
        profile = self.profiles.get(graphed)
        host_bound = bool(profile and is_host_bound(profile))
        most = priors.SPREAD_AT_THE_LIMIT if host_bound else 1
        doubts, timed, gpu_time = dict.fromkeys(chosen, 1.0), set[str](), 1.0
        if profile and waiting_share(profile) < priors.HOST_LIMIT_GAIN:
            doubts |= dict.fromkeys(self._of_host, priors.SPREAD_AT_THE_LIMIT)
        elsewhere = priors.SURVEY_BATCH_SPREAD * math.log2(batch / self.batch)
        for family, names in self._families.items():
            doubts |= dict.fromkeys(names, most)
            if (time := self._times.get(self._key(family, chosen))) is not None:
                gpu_time, timed = gpu_time + time - 1, timed.union(names)
                # The error is that of a difference between two values.
                each = priors.SURVEY_ERROR / math.sqrt(2 * len(names))
                doubts |= {name: min(math.hypot(each / knobs.spec_of(name).spread, elsewhere), most) for name in names}
            else:
                gpu_time += self._time_of_relative(family, chosen) - 1
        gain = speed_gain(profile, max(gpu_time, 0.1))
        return Known(gain, tuple(doubts.values()), frozenset(timed), host_bound)

    def _time_of_relative(self, family: str, chosen: dict[str, str]) -> float:
        """The time of a pair of kernel and cache type that was not timed.

        It is that of another kernel with this type of cache, times the ratio of the two with the launch's own type.
        """
        timed, names = {values: t for (of, values), t in self._times.items() if of == family}, self._families[family]

        def pair(kernel: tuple[str, ...], cache: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(k if name in KERNEL_KNOBS else c for name, k, c in zip(names, kernel, cache, strict=True))

        wanted = self._key(family, chosen)[1]
        own = next(iter(timed), wanted)
        relative = next((values for values in timed if pair(values, wanted) == values), own)
        return timed.get(relative, 1) * timed.get(pair(wanted, own), 1) / timed.get(pair(relative, own), 1)

    def _key(self, family: str, chosen: dict[str, str]) -> tuple[str, tuple[str, ...]]:
        return family, tuple(chosen[name] for name in self._families[family])
