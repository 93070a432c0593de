"""The end of a search: the trials that it still needs, and the finalists that it hands to the confirmation."""

import math
from dataclasses import astuple

import numpy as np

from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.measure.statistics import NEGLIGIBLE_GAIN, boots_to_settle
from autotune.search.changes import (
    best_lossless,
    lossless_rival,
    lossy_changes,
    undone,
    with_own_context,
    without_idle_changes,
)
from autotune.search.history import Trial, settings_key
from autotune.search.models.costs import Seconds
from autotune.search.models.surrogate import TIE, chance_above_zero
from autotune.search.search import Search
from autotune.study.decisions.budget import Budget, first_plain_boot, reserve
from autotune.study.decisions.long_shot import for_plain_boot, long_shot
from autotune.study.decisions.lower_share import for_first_soak
from autotune.study.decisions.situation import Situation
from autotune.study.verdict import Finalist

_MOST_WEIGHED = 32
_CLOSE = 0.85
"""The share of the leader's speed from which an abandoned trial may yet tie with it."""
_OPEN_CHANCE = 0.2
"""The chance of a gain that matters, from which a trial behind the baseline is worth confirming."""


def choose_finalists(now: Situation) -> tuple[Finalist, ...]:
    """The leader, the best lossless trial if the leader is lossy, and the export of an earlier round, best first."""
    search, history, standing = now.search, now.history, now.progress.verdict
    leader = _leader(search, now.budget)
    exported = history.trials[standing.winner] if standing and standing.winner is not None else None
    trials = [_tidiest(search, now.budget, leader)] if leader else []
    if trials and (lossless := lossless_rival(search, trials[0])):
        lossless = _tidiest(search, now.budget, lossless)
        trials = [*trials * _can_tell_apart(search, now.budget, trials[0], lossless), lossless]
    elif trials and lossy_changes(search, trials[0].settings) and history.reference and history.reference.settings:
        # If the loss does not pay, the repair is exported, and that needs a plain boot too.
        trials *= _can_tell_apart(search, now.budget, trials[0], history.reference)
    trials += [exported] if exported and exported is not history.reference else []
    # A lossy trial has to beat the lossless ones, and never the other way round, so it comes before them.
    lossy = {trial.number: bool(lossy_changes(search, trial.settings)) for trial in trials}
    order, before = sorted(lossy, key=lambda n: not lossy[n]), {f.trial: f for f in now.progress.finalists}
    finalists = []
    for place, number in enumerate(order):
        rivals = [n for n in order[place + 1 :] if lossy[number] > lossy[n] or history.trials[n] is exported]
        # Earlier boots count only against the rivals that they alternated with.
        since = before[number].since if number in before and {*rivals} <= {*before[number].rivals} else now.first_boot
        is_export = history.trials[number] is exported
        finalists.append(Finalist(trial=number, lossy=lossy[number], exported=is_export, rivals=rivals, since=since))
    return tuple(finalists or (f for f in before.values() if history.trials[f.trial].status == "complete"))


def closing_settings(now: Situation) -> Settings | None:
    """Settings that the search should still measure before it names its finalists, whatever the sampler or --trials.

    They are the leader without its idle changes, then as one server, then without its lossy changes. Where nothing
    leads, they are a long shot.
    """
    search, budget, history = now.search, now.budget, now.history
    if (leader := _leader(search, budget)) is None:
        return for_plain_boot(search, shot) if (shot := long_shot(search, budget)) else None
    assert history.reference
    best = _tidiest(search, budget, leader)
    going_back = _time_to_make_safe(search, best).likely
    # Any of these may turn out worse, so there must be time to confirm the leader after all. Once a launch is safe,
    # making its gain sure comes first.
    pair = search.costs.plain_boot(best) + search.costs.plain_boot(history.reference)
    has_safe = bool(history.confirmed() - {history.reference.number})
    held = going_back + (3 * pair.likely if has_safe else search.costs.plain_boot(history.reference).likely)
    wanted = [
        (_tidied(search, leader, measured_only=False), held),
        (_tidied(search, leader, measured_only=True), held * has_safe),
        (_as_one_server(search, best), going_back + 2 * pair.likely),
        (_lossless_twin(search, best), going_back + pair.likely),
    ]
    for asked, seconds_after in wanted:
        if asked is None or not _is_unmeasured(search, asked, best):
            continue
        if _is_unmeasured(search, settings := for_first_soak(search, asked), best):
            own = search.costs.plain_boot(settings, leader.context or 1)
            # Where it cannot be worse than the leader, it may take the place of the leader's own plain boot.
            in_its_place = not seconds_after and own.likely <= going_back
            if in_its_place or (own.likely + seconds_after if seconds_after else own.high) <= budget.left:
                return settings
    return None


def _lossless_twin(search: Search, trial: Trial) -> Settings | None:
    """The trial without its lossy changes, if that promises to beat every lossless trial so far."""
    posterior, lossy = search.posterior, lossy_changes(search, trial.settings)
    twin = search.to_boot(undone(search, trial.settings, lossy))
    point, rival = posterior.features(twin), best_lossless(search) or search.history.reference
    if not (lossy and rival and search.rules.allow(twin, point.shape)):
        return None
    if search.problem.objective.scores_workload:
        return twin if rival.miss or posterior.ahead([point], of=rival).mean[0] > TIE else None
    return twin if math.log(max(posterior.context(point.shape), 1) / (rival.context or 1)) > TIE else None


def _is_unmeasured(search: Search, settings: Settings, leader: Trial) -> bool:
    twin = search.history.find(settings)
    if twin is None:
        return settings_key(settings) not in search.booted
    # The search abandons what does not beat the leader, so one that came close has yet to show whether it ties.
    plain = twin.boot in search.history.boots and search.history.boots[twin.boot].proposal.stressed
    return twin.status == "abandoned" and not plain and _speed(search, twin) > _CLOSE * _speed(search, leader)


def _leader(search: Search, budget: Budget) -> Trial | None:
    """The trial to confirm: the best that keeps the limits, weighed against the time that is left.

    Where the baseline leads, it is a trial that is safe or may yet beat the baseline, or else None.
    """
    history, posterior = search.history, search.posterior
    reference, safe = history.reference, history.confirmed()
    assert reference
    ranked = [trial for trial in posterior.finalists() if not history.failed_under_stress(trial)]
    if not ranked:
        return None
    leader, checked = ranked[0], next((t for t in ranked if t.number in safe and t is not reference), None)
    if leader is reference:
        return checked or (None if long_shot(search, budget) else _open_rival(search, ranked))
    if leader.number in safe:
        return leader
    if checked:
        # The search's leader owes part of its lead in speed to luck.
        exact = search.problem.objective.exact_ratio(leader, checked)
        leads = posterior.lead(leader, checked) > TIE * (1 if exact else 2)
        at_once = _is_clearly_better(search, leader, checked) and first_plain_boot(search, leader).high <= budget.left
        return leader if leads and (at_once or _has_time_to_confirm(search, budget, leader)) else checked
    if first_plain_boot(search, leader).high <= budget.deadline:
        return leader
    better = [trial for trial in ranked[:_MOST_WEIGHED] if posterior.lead(trial, reference) > TIE]
    return max([leader, *better], key=lambda trial: _gain_in_time(search, budget, trial))


def _tidied(search: Search, trial: Trial, measured_only: bool) -> Settings:
    return with_own_context(search, without_idle_changes(search, trial, measured_only))


def _tidiest(search: Search, budget: Budget, trial: Trial) -> Trial:
    """The measured trial that stands for this one: without its idle changes, and as one server where that ties."""
    history = search.history

    def usable(settings: Settings | None) -> Trial | None:
        twin = None if settings is None else history.find(settings)
        if (
            twin is None
            or twin.status != "complete"
            or twin is history.reference
            or search.rules.would_fail_late(twin.settings)
        ):
            return None
        no_dearer = twin.number in history.confirmed() or trial.number not in history.confirmed()
        return twin if no_dearer or twin is trial or _has_time_to_confirm(search, budget, twin) else None

    tidy = usable(_tidied(search, trial, False)) or usable(_tidied(search, trial, True)) or trial
    # The model of speed hardly tells ranks from replicas, so their own measurements decide, whichever of them leads.
    if (apart := usable(_as_replicas(search, tidy))) and _speed(search, apart) > _speed(search, tidy):
        tidy = apart
    one = usable(_as_one_server(search, tidy))
    return one if one and _speed(search, one) > math.exp(-TIE) * _speed(search, tidy) else tidy


def _as_replicas(search: Search, trial: Trial) -> Settings | None:
    """The trial's data-parallel ranks as separate servers."""
    problem, shape = search.problem, search.problem.deployment.shape(trial.settings)
    if shape.engines <= shape.replicas:
        return None
    return problem.tidy(trial.settings | {knobs.DATA_PARALLEL: 1, knobs.REPLICAS: shape.engines})


def _as_one_server(search: Search, trial: Trial) -> Settings | None:
    """The trial's replicas as ranks of vLLM's own data parallelism, which needs no load balancer."""
    problem, shape = search.problem, search.problem.deployment.shape(trial.settings)
    ranks = problem.space.knobs.get(knobs.DATA_PARALLEL)
    if shape.replicas == 1 or ranks is None or shape.engines not in ranks.values:
        return None
    return problem.tidy(trial.settings | {knobs.DATA_PARALLEL: shape.engines, knobs.REPLICAS: 1})


def _speed(search: Search, trial: Trial) -> float:
    """The mean over all trials of these settings. One that the search has abandoned is no less evidence."""
    seen = [m for other in search.history.trials if other.settings == trial.settings for m in other.measurements]
    return search.problem.objective.mean_speed(seen, search.problem.gpus(trial.settings))


def _can_tell_apart(search: Search, budget: Budget, lossy: Trial, lossless: Trial) -> bool:
    """Whether the time left can show that the lossy trial is the better one, and otherwise confirm the lossless."""
    if _is_clearly_better(search, lossy, lossless):
        return True
    both = _time_to_make_safe(search, lossy) + _time_to_make_safe(search, lossless)
    # Where most of the gain is the lossless one's, proving that comes first.
    held = reserve(search, budget)
    proving = held.baseline * (search.posterior.lead(lossy, lossless) < held.lead / 2)
    return both.likely + proving <= budget.left


def _is_clearly_better(search: Search, trial: Trial, other: Trial) -> bool:
    """Whether a trial's lead is so far beyond the noise that its first plain boot will show it."""
    lead, noise = math.exp(search.posterior.lead(trial, other)), search.posterior.boot_noise
    return bool(search.problem.objective.exact_ratio(trial, other)) or boots_to_settle(lead, noise) <= 2


def _time_to_make_safe(search: Search, trial: Trial) -> Seconds:
    return Seconds() if trial.number in search.history.confirmed() else first_plain_boot(search, trial)


def _has_time_to_confirm(search: Search, budget: Budget, trial: Trial) -> bool:
    assert search.history.reference
    pair = search.costs.plain_boot(trial) + search.costs.plain_boot(search.history.reference)
    return (first_plain_boot(search, trial) + pair).likely <= budget.left


def _gain_in_time(search: Search, budget: Budget, trial: Trial) -> float:
    """A trial's lead over the baseline, times the chance that its plain boot ends before the deadline."""
    assert search.history.reference
    chance = np.interp(budget.deadline, astuple(first_plain_boot(search, trial)), (0.05, 0.5, 0.95), left=0)
    return float(chance) * search.posterior.lead(trial, search.history.reference)


def _open_rival(search: Search, ranked: list[Trial]) -> Trial | None:
    """The trial behind the baseline that is the likeliest to be better after all, if any has a fair chance."""
    reference, objective = ranked[0], search.problem.objective
    rivals = [trial for trial in ranked[1:] if not objective.exact_ratio(trial, reference)]
    if not rivals:
        return None
    ahead, doubt = search.posterior.ahead([search.posterior.features_of(trial) for trial in rivals], of=reference)
    chances = chance_above_zero(ahead - math.log1p(NEGLIGIBLE_GAIN), doubt)
    return rivals[int(chances.argmax())] if chances.max() > _OPEN_CHANCE else None
