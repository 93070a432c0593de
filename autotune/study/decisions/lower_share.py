"""When a finalist gets a lower memory share, so that it leaves enough free under its soak."""

from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.search.headroom import kept_free, least_left_free, left_free, lowered_share, most_left_free
from autotune.search.history import Boot, Proposal, Trial
from autotune.search.search import Search

_CHEAP = 0.03
"""The share of the KV cache that is given up to make a second boot unlikely."""


def for_first_soak(search: Search, settings: Settings, trial: Trial | None = None) -> Settings:
    """The settings, with a lower share where they will leave too little free, or may and it costs next to nothing."""
    problem, history, shape = search.problem, search.history, search.problem.deployment.shape
    most = most_left_free(problem, history, trial, settings) if trial else None
    careful = _with_headroom(search, settings, least_left_free(problem, history, settings, most))
    if careful and careful.get(knobs.LENGTH) == settings.get(knobs.LENGTH):
        before, after = (search.memory.capacity(shape(each)) for each in (settings, careful))
        if before and after and after >= (1 - _CHEAP) * before:
            return careful
    return _with_headroom(search, settings, most) or settings


def headroom_retry(search: Search, boot: Boot) -> Proposal | None:
    """The same launch with a lower memory share, if all that it missed in its soak was the memory to leave free."""
    if [name for name, miss in boot.violations.items() if miss > 0] != ["headroom"] or not boot.soak:
        return None
    lower = _with_headroom(search, boot.proposal.settings, left_free(search.problem, boot.soak))
    return boot.proposal.but(settings=lower, booted=lower, stressed=False, faults=0) if lower else None


def _with_headroom(search: Search, settings: Settings, free: int | None) -> Settings | None:
    """The settings with a lower memory share, if these free bytes are too few and a lower share still fits."""
    problem = search.problem
    shape, kept = problem.deployment.shape(settings), kept_free(problem, search.history)
    if free is None or free >= kept or shape.kv_bytes or not (settings and problem.space.may_change(knobs.SHARE)):
        return None
    lower = settings | {knobs.SHARE: lowered_share(problem, shape.share, kept - free)}
    if knobs.LENGTH in problem.objective.own_knobs:
        lower[knobs.LENGTH] = search.posterior.context(problem.deployment.shape(lower))
    return lower if lower[knobs.SHARE] > 0 and search.rules.fits(problem.deployment.shape(lower)) else None
