"""The long shot: a last candidate that skips the search's boot, and can be exported after one plain boot."""

import math

import numpy as np

from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.search.acquisition import best_candidates
from autotune.search.history import settings_key
from autotune.search.samplers.choice import SAMPLERS
from autotune.search.search import Candidate, Search
from autotune.study.decisions.budget import LARGE_GAIN, Budget, Reserve, baseline_boot, may_boot, time_needed
from autotune.study.decisions.lower_share import for_first_soak

_WORTH_A_REPAIR = math.log(2)
"""The gain in context for which a long shot may take the time that would have made a repaired launch safe."""


def long_shot(search: Search, budget: Budget) -> Candidate | None:
    """The untried candidate with the likeliest large gain whose plain boot fits, while no trial beats the baseline."""
    reference, costs = search.history.reference, search.costs
    assert reference
    has_leader = next(search.posterior.finalists(), reference) is not reference
    if has_leader or budget.trials_left <= 0 or not SAMPLERS[search.problem.sampler].follows_model:
        return None
    for_speed = search.problem.objective.scores_workload
    if reference.settings and for_speed:
        return None

    def qualifies(candidate: Candidate) -> bool:
        least = _WORTH_A_REPAIR if reference.settings else LARGE_GAIN
        if candidate.gain < least or (settings := for_plain_boot(search, candidate)) is None:
            return False
        seconds = costs.plain_boot(settings, candidate.context)
        in_time = (seconds.likely if reference.settings else seconds.low) <= budget.left
        return in_time and not costs.boots.builds_flashinfer(settings)

    shots = list(filter(qualifies, best_candidates(search)))
    if not (shots and for_speed):
        return next(iter(shots), None)
    # There is no second try, so a wide doubt is no merit here.
    ahead = search.posterior.ahead([search.posterior.features(shot.settings) for shot in shots], of=reference).mean
    return shots[int(np.argmax(ahead))]


def for_plain_boot(search: Search, candidate: Candidate) -> Settings | None:
    """A candidate as it would be exported. None if that has been booted, or if only a boot can tell its context."""
    problem, objective = search.problem, search.problem.objective
    if objective.scores_workload:
        settings = for_first_soak(search, candidate.settings)
        return None if settings_key(settings) in search.booted else settings
    # A latency limit, or room for several requests, may shorten a context that vLLM itself accepts.
    if objective.slos or objective.streams > 1 or not 0 < problem.deployment.checkpoint.max_length <= candidate.context:
        return None
    return problem.tidy(candidate.settings | {knobs.LENGTH: candidate.context})


def is_last(search: Search, budget: Budget, held: Reserve, shot: Candidate) -> bool:
    """Whether a boot of the search would be wasted on this candidate.

    It must leave the time to prove a gain in speed. In a context study such a boot screens nothing, so it is of use
    only if another candidate can follow.
    """
    candidates = 1 if search.problem.objective.scores_workload else 2
    needed = time_needed(search, shot) * candidates + baseline_boot(search)
    return needed.likely > budget.left or not may_boot(search, budget, held, shot)
