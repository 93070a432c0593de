"""How much of a kernel's gain reaches the speed: none where the GPU waits for the host."""

import math

from autotune import priors
from autotune.search.history import History, Profile


def profiles(history: History) -> list[Profile]:
    """Each is of a trial that led when it was taken."""
    return [boot.profile for boot in history.boots.values() if boot.profile and boot.profile.gpu_seconds]


def busy_share(profile: Profile) -> float:
    return min(sum(profile.gpu_seconds.values()) / profile.seconds, 1)


def speed_gain(profile: Profile | None, gpu_time: float) -> float:
    """The logarithm of the speed, if the GPU's time became this many times what it is."""
    busy = min(busy_share(profile) * (1 + priors.GAPS_BETWEEN_KERNELS), 1) if profile else 1
    power = priors.HOST_OVERLAP
    return -math.log(1 - busy**power + (busy * gpu_time) ** power) / power


def is_host_bound(profile: Profile) -> bool:
    return speed_gain(profile, priors.BEST_KERNEL_TIME) < priors.HOST_LIMIT_GAIN
