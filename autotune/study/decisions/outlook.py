"""A study's verdict, with what a resume could add to it: the untried values, and the budget that should settle it."""

from autotune.measure.statistics import boots_to_settle
from autotune.search.acquisition import best_candidates
from autotune.search.models.costs import Seconds
from autotune.search.search import Search
from autotune.study.decisions.budget import Budget, first_plain_boot, least_study, rounded_up
from autotune.study.decisions.findings import baseline_of, findings_of
from autotune.study.decisions.untried import untried_values
from autotune.study.state import State
from autotune.study.verdict import Finding, Verdict, is_open, name_winner

_OPEN_GAIN = 0.015
"""The expected gain of an untried setting from which the baseline is not called the best."""
_MARGIN = 1.15


def conclude(state: State, search: Search, budget: Budget) -> Verdict:
    history, ended = state.history, state.progress.ended
    if history.reference is None:
        return _without_baseline(search, budget, Verdict(winner=None, status="inconclusive", ended=ended))
    untried = max(best_candidates(search), key=lambda candidate: candidate.gain, default=None)
    searched_out = ended == "exhausted" or untried is None or (len(history.trials) > 1 and untried.gain < _OPEN_GAIN)
    verdict = name_winner(baseline_of(state, search), findings_of(state, search), searched_out)
    verdict = verdict.but(ended=ended, untried=tuple(untried_values(search, budget)))
    if not verdict.unsure:
        return verdict
    needed = Seconds() if verdict.winner in history.confirmed() else first_plain_boot(search, history.reference)
    if verdict.needs_confirming:
        needed += _time_to_confirm(search, next(filter(is_open, verdict.findings)))
    elif not searched_out:
        needed += least_study(search, untried)
    return _with_settling_budget(verdict, budget, needed.high)


def _time_to_confirm(search: Search, finding: Finding) -> Seconds:
    history, noise = search.history, search.posterior.boot_noise
    assert history.reference
    trials = [history.reference, *(history.trials[number] for number in (finding.trial, *finding.over_rivals))]
    turn = sum((search.costs.plain_boot(trial) for trial in trials), Seconds())
    if finding.safety != "safe":
        return first_plain_boot(search, trials[1]) + turn * 2
    return turn * max(1, *(max(boots_to_settle(gain.ratio, noise), 2) - gain.boots for gain in finding.gains))


def _without_baseline(search: Search, budget: Budget, verdict: Verdict) -> Verdict:
    """The verdict where nothing has served. More time helps only if the budget cut a boot off."""
    if verdict.ended != "budget":
        return verdict
    cut_off = max((boot.seconds or 0 for boot in search.history.boots.values() if not boot.served), default=0)
    return _with_settling_budget(verdict, budget, max((search.costs.trial({}) + least_study(search)).high, 3 * cut_off))


def _with_settling_budget(verdict: Verdict, budget: Budget, seconds: float) -> Verdict:
    spent = budget.total - budget.left
    # It must differ from the present budget, or a resume would take the study as finished.
    return verdict.but(settling_budget=rounded_up(max(spent + _MARGIN * seconds, budget.total + 1)))
