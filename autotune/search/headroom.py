"""The GPU memory that a winner must leave free, and the memory shares that leave it."""

import math

from autotune import priors
from autotune.engine.knobs import TEXT_ONLY, Settings
from autotune.measure.soak import Soak
from autotune.search.history import History, Trial
from autotune.search.problem import Problem
from autotune.units import GIB

_SLACK = 64 * 2**20
"""The free memory of one launch varies by about this much from boot to boot."""
_DOUBT = GIB // 2
"""A launch's soak may leave this much less free than the boots before it suggest."""


def kept_free(problem: Problem, history: History) -> int:
    """The bytes of `--headroom`, or else as many as the baseline left free under its soak, up to 1 GiB."""
    if problem.objective.headroom is not None:
        return problem.objective.headroom
    return min(max((_left_by_baseline(problem, history) or 0) - _SLACK, 0), GIB)


def left_free(problem: Problem, soak: Soak) -> int | None:
    """The free bytes that are set against `kept_free`.

    PyTorch keeps more memory the longer traffic varies, and the baseline may be sent each kind only once. So unless
    the user has set a limit, only the first pass of a soak counts.
    """
    whole = problem.objective.headroom is not None or soak.first_pass_free_bytes is None
    return soak.free_bytes if whole else soak.first_pass_free_bytes


def most_left_free(problem: Problem, history: History, trial: Trial, settings: Settings) -> int | None:
    """The most that a trial's plain boot with these settings should leave free. None if its own boot does not tell.

    A soak takes more memory than the workload: as much more as the baseline's did, if it has the same images
    and batches as large.
    """
    if history.reference is None or trial.boot is None:
        return None
    shape, reference, boot = problem.deployment.shape, history.reference, history.boots[trial.boot]
    ours, theirs = (_left_by_workload(history, each) for each in (trial, reference))
    plain, booted, own = shape(settings), shape(boot.proposal.booted), shape(reference.settings)
    if ours is None or theirs is None or plain._replace(lower_limits=booted.lower_limits) != booted:
        return None
    # Another process's memory may be gone by the next boot.
    if boot.neighbours or trial.measurements[0].gpu_processes > reference.measurements[0].gpu_processes:
        return None
    # A boot that measures a loss of quality does so before the workload, and so has taken a part of that already.
    takes_as_much = plain.admitted >= own.admitted and plain.scheduled >= own.scheduled and not boot.quality
    takes_as_much &= settings.get(TEXT_ONLY) == reference.settings.get(TEXT_ONLY)
    return ours - takes_as_much * (theirs - (_left_by_baseline(problem, history) or theirs))


def least_left_free(problem: Problem, history: History, settings: Settings, most: int | None) -> int | None:
    """The least that these settings should leave free, going by the baseline and by `most_left_free`, if known."""
    free, reference, deployment = _left_by_baseline(problem, history), history.reference, problem.deployment
    if free is None or reference is None or settings == reference.settings:
        return None
    more = deployment.shape(settings).share - deployment.shape(reference.settings).share
    free -= round(more * deployment.gpus[0].total_bytes)
    return min(free, free if most is None else most) - _DOUBT


def highest_share(problem: Problem) -> float:
    """The memory share that leaves `--headroom` free, beside what other processes hold."""
    spare = (problem.objective.headroom or 0) + priors.OUTSIDE_THE_SHARE
    return min(
        ((gpu.free_bytes - spare - gpu.kept_for_host) / gpu.total_bytes for gpu in problem.deployment.gpus), default=1
    )


def highest_safe_share(problem: Problem, history: History) -> float:
    """The highest memory share that should leave enough free, going by what the baseline's left."""
    free, reference = _left_by_baseline(problem, history), history.reference
    if free is None or reference is None or problem.objective.headroom is not None:
        return highest_share(problem)
    spare = (free - kept_free(problem, history)) / problem.deployment.gpus[0].total_bytes
    return min(highest_share(problem), problem.deployment.shape(reference.settings).share + spare)


def lowered_share(problem: Problem, share: float, missing_bytes: float) -> float:
    """The share that frees these bytes too, in whole points."""
    return math.floor(100 * (share - (missing_bytes + _SLACK) / problem.deployment.gpus[0].total_bytes)) / 100


def _left_by_baseline(problem: Problem, history: History) -> int | None:
    if (reference := history.reference) is None:
        return None
    soaked = (left_free(problem, soak) for soak in history.soaks(reference))
    return min((free for free in soaked if free is not None), default=_left_by_workload(history, reference))


def _left_by_workload(history: History, trial: Trial) -> int | None:
    """The free bytes under the first trial of this one's boot, since PyTorch keeps what any later traffic took."""
    first = next((other for other in history.trials if other.boot == trial.boot and other.measurements), trial)
    return min((load.free_bytes for load in first.measurements if load.free_bytes is not None), default=None)
