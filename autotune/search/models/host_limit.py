"""Which is the limit, the GPU or the host. No kernel helps a GPU that waits, and no CUDA graph one that does not."""

import math

from autotune import priors
from autotune.engine.shape import Shape
from autotune.measure.workload import Workload
from autotune.search.history import History, Profile


def profiles(history: History) -> list[Profile]:
    """The study's GPU profiles. Each is of a trial that led when it was taken."""
    return [boot.profile for boot in history.boots.values() if boot.profile and boot.profile.gpu_seconds]


def busy_share(profile: Profile) -> float:
    return min(sum(profile.gpu_seconds.values()) / profile.seconds, 1)


def waiting_share(profile: Profile) -> float:
    """The share of the time that a quicker host would save."""
    return max(1 - busy_share(profile) * (1 + priors.GAPS_BETWEEN_KERNELS), 0)


def prompt_share(workload: Workload) -> float:
    """The share of the work that goes to reading prompts, at a large batch."""
    read = workload.mean_read
    return read / (read + priors.OUTPUT_TOKEN_COST * workload.mean_output)


def reading_share(workload: Workload, batch: float) -> float:
    """The share of the time that goes to reading prompts. It grows with the batch, which shares the decoding."""
    return prompt_share(workload) * batch / (batch + priors.HALF_BATCH)


def ungraphed_share(shape: Shape, workload: Workload) -> float:
    batch = min(shape.seqs, workload.in_flight)
    if not shape.decode_graphs or shape.prefill_graphs >= min(shape.tokens, workload.largest_step(batch)):
        return 0
    return reading_share(workload, batch)


def speed_gain(profile: Profile | None, gpu_time: float) -> float:
    """The logarithm of the speed, if the GPU's time became this many times what it is."""
    busy = 1 - waiting_share(profile) if profile else 1
    power = priors.MIXED_HOST_OVERLAP if profile and profile.ungraphed_share > 1 - busy else priors.HOST_OVERLAP
    return -math.log(1 - busy**power + (busy * gpu_time) ** power) / power


def is_host_bound(profile: Profile) -> bool:
    return speed_gain(profile, priors.BEST_KERNEL_TIME) < priors.HOST_LIMIT_GAIN
