"""Choosing the launch to confirm."""

import math
from dataclasses import astuple

import numpy as np

from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.measure.statistics import NEGLIGIBLE_GAIN
from autotune.search.acquisition import best_candidates
from autotune.search.changes import without_idle_changes
from autotune.search.history import Trial
from autotune.search.models.surrogate import TIE, chance_above_zero
from autotune.search.samplers.choice import SAMPLERS
from autotune.search.search import Candidate, Search
from autotune.study.decisions.budget import LARGE_GAIN, Budget, first_plain_boot

_MOST_FINALISTS = 4
"""So many may pass a plain boot after one search. Past that the differences between them are noise."""
_MOST_SIMPLIFIED, _MOST_WEIGHED = 2, 32
_CLOSE = 0.85
_OPEN_CHANCE = 0.2
"""A trial with this chance of a gain that matters keeps the baseline from being called the best."""


def choose_finalist(search: Search, budget: Budget) -> Trial | Settings | None:
    """A trial, or settings that are yet to be measured. None if no trial keeps the limits."""
    reference, safe = search.history.reference, search.history.confirmed()
    ranked = list(search.posterior.finalists()) if reference else []
    if not ranked or reference is None:
        return None
    leader = ranked[0]
    checked = next((trial for trial in ranked if trial.number in safe and trial is not reference), None)
    if leader is reference:
        if shot := long_shot(search, budget):
            return shot.settings
        leader = _open_rival(search, ranked) or checked or reference
    if leader is reference:
        return reference
    if checked and leader.number not in safe:
        ahead = search.posterior.lead(leader, checked) > TIE
        leader = leader if ahead and _has_time_to_change(search, budget, leader) else checked
    elif leader.number not in safe and first_plain_boot(search, leader).high > budget.deadline:
        better = [t for t in ranked[:_MOST_WEIGHED] if search.posterior.lead(t, reference) > TIE]
        leader = max([leader, *better], key=lambda trial: _gain_in_time(search, budget, trial))
    chosen = _simplified(search, budget, leader)
    return chosen if isinstance(chosen, dict) else _as_one_server(search, budget, chosen)


def _as_one_server(search: Search, budget: Budget, leader: Trial) -> Trial | Settings:
    """vLLM's own data parallelism needs no balancer, so it replaces replicas where it is as good."""
    problem, shape = search.problem, search.problem.deployment.shape(leader.settings)
    settings = problem.tidy(leader.settings | {knobs.DATA_PARALLEL: shape.engines, knobs.REPLICAS: 1})
    ranks = problem.space.knobs.get(knobs.DATA_PARALLEL)
    if shape.replicas == 1 or ranks is None or shape.engines not in ranks.values:
        return leader

    def speed(trial: Trial) -> float:
        seen = [m for boot in search.history.proofs(trial) for m in boot.measurements] or trial.measurements
        return problem.objective.mean_speed(seen, problem.gpus(trial.settings))

    if twin := search.history.find(settings):
        if twin.status == "complete":
            return twin if speed(twin) > math.exp(-TIE) * speed(leader) else leader
        # The search abandons what does not beat the leader, so one that came close has yet to show whether it ties.
        if twin.status != "abandoned" or speed(twin) < _CLOSE * speed(leader):
            return leader
    # Only once the replicas are safe to export, and with time left to make either of them sure.
    pair = search.costs.plain_boot(leader) + search.costs.plain_boot(search.history.reference or {})
    in_time = (search.costs.plain_boot(settings, leader.context or 1) + pair * 2).likely <= budget.left
    allowed = search.rules.allow(settings, problem.deployment.shape(settings)) and budget.trials_left > 0
    return settings if leader.number in search.history.confirmed() and in_time and allowed else leader


def _gain_in_time(search: Search, budget: Budget, trial: Trial) -> float:
    """Its lead over the baseline, times the chance that its plain boot ends before the deadline."""
    assert search.history.reference
    chance = np.interp(budget.deadline, astuple(first_plain_boot(search, trial)), (0.05, 0.5, 0.95), left=0)
    return float(chance) * search.posterior.lead(trial, search.history.reference)


def _simplified(search: Search, budget: Budget, leader: Trial) -> Trial | Settings:
    """It gives the leader without its idle changes. That may turn out worse, so there must be time to go back."""
    history, safe = search.history, search.history.confirmed()
    going_back = 0 if leader.number in safe else first_plain_boot(search, leader).likely
    new_trials = sum(history.boots[t.boot].proposal.stressed for t in history.trials if t.boot in history.boots)
    for measured_only in (False, True):
        settings = without_idle_changes(search, leader, measured_only)
        twin = history.find(settings)
        if twin and (twin is leader or twin.number in safe or twin is history.reference):
            return leader if twin is history.reference else twin
        if not twin and (budget.trials_left <= 0 or new_trials >= _MOST_SIMPLIFIED):
            continue
        own = search.costs.plain_boot(twin or settings, leader.context or 1)
        if twin and not going_back:
            fits = _has_time_to_change(search, budget, twin)
        elif twin or measured_only:
            fits = own.high <= budget.left or own.likely <= going_back
        else:
            fits = own.likely + going_back + search.costs.plain_boot(history.reference or {}).likely <= budget.left
        if fits:
            return twin or settings
    return leader


def _has_time_to_change(search: Search, budget: Budget, trial: Trial) -> bool:
    history = search.history
    assert history.reference
    searched = max(boot.number for boot in history.boots.values() if boot.searches)
    finalists = sum(boot.stressed for boot in history.boots.values() if boot.number > searched)
    pair = search.costs.plain_boot(trial) + search.costs.plain_boot(history.reference)
    return finalists < _MOST_FINALISTS and (first_plain_boot(search, trial) + pair).likely <= budget.left


def _open_rival(search: Search, ranked: list[Trial]) -> Trial | None:
    """A trial that noise may have hidden behind the baseline."""
    reference, objective = ranked[0], search.problem.objective
    rivals = [trial for trial in ranked[1:] if not objective.exact_ratio(trial, reference)]
    if not rivals:
        return None
    ahead, doubt = search.posterior.ahead([search.posterior.features_of(trial) for trial in rivals], of=reference)
    chances = chance_above_zero(ahead - math.log1p(NEGLIGIBLE_GAIN), doubt)
    return rivals[int(chances.argmax())] if chances.max() > _OPEN_CHANCE else None


def long_shot(search: Search, budget: Budget) -> Candidate | None:
    """With time for one boot only, the likeliest large gain is of more use than the user's own launch again."""
    reference, builds = search.history.reference, search.costs.boots.builds_flashinfer
    assert reference
    # An objective that finds a knob's value itself needs a boot for that before the plain one.
    at_once = SAMPLERS[search.problem.sampler].follows_model and not search.problem.objective.own_knobs
    if reference.settings or budget.trials_left <= 0 or not at_once:
        return None
    large = [c for c in best_candidates(search) if c.gain >= LARGE_GAIN and not builds(c.settings)]
    if not large:
        return None
    # There is no second try, so a wide doubt is no merit here.
    ahead = search.posterior.ahead([search.posterior.features(c.settings) for c in large], of=reference).mean
    hopeful = (large[index] for index in np.argsort(-ahead))
    return next((c for c in hopeful if search.costs.plain_boot(c.settings, c.context).low <= budget.left), None)
