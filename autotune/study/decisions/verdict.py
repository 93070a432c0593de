"""Drawing a study's verdict from its boots."""

from autotune.measure.statistics import boots_to_settle
from autotune.search.acquisition import best_candidates
from autotune.search.cut import is_lossy
from autotune.search.history import History, Trial
from autotune.search.search import Search
from autotune.study.decisions.budget import Budget, first_plain_boot, least_study, rounded_up
from autotune.study.decisions.comparison import Comparison
from autotune.study.decisions.untried import untried_values
from autotune.study.state import Ending, Verdict

_OPEN_GAIN = 0.015
"""While an untried setting is expected to gain this much, the baseline is not called the best."""
_MARGIN = 1.15


def judge(
    search: Search, budget: Budget, finalist: Trial | None, comparison: Comparison | None, ended: Ending
) -> Verdict:
    """`comparison` is None unless the finalist has passed a plain boot and differs from the reference."""
    history, reference = search.history, search.history.reference
    if reference is None:
        # With the trial that the budget had no room for.
        needed = search.costs.trial({}) + least_study(search)
        cut_off = max((boot.seconds or 0 for boot in history.boots.values() if not boot.served), default=0)
        unsure = Verdict(winner=None, status="inconclusive", ended=ended)
        return _with_settling(unsure, budget, max(needed.high, 3 * cut_off)) if ended == "budget" else unsure
    own = reference.number if reference.number in history.confirmed() else None
    verdict = Verdict(winner=own, status="inconclusive", ended=ended, untried=untried_values(search, budget))
    if finalist is None or finalist is reference:
        return _without_rival(search, budget, verdict, keeps_limits=finalist is not None)
    verdict, costs = verdict.but(finalist=finalist.number), search.costs
    pair = costs.plain_boot(finalist) + costs.plain_boot(reference)
    if comparison is None:
        return _with_settling(verdict, budget, (first_plain_boot(search, finalist) + pair * 2).high)
    verdict = verdict.but(status=comparison.status, gain=comparison.gain)
    if comparison.finalist_wins:
        verdict = verdict.but(winner=finalist.number, lossless=_number(best_lossless(search, finalist)))
    elif own is None:
        verdict = verdict.but(status="inconclusive")
    elif verdict.status == "no_gain" and _without_rival(search, budget, verdict, keeps_limits=True).unsure:
        # This finalist gains nothing, and others that might are untried.
        return _without_rival(search, budget, verdict.but(finalist=None, gain=None), keeps_limits=True)
    pairs = max(boots_to_settle(comparison.gain.ratio, comparison.noise), 2) - comparison.gain.boots
    stress = 0 if verdict.winner is not None else first_plain_boot(search, reference).high
    return _with_settling(verdict, budget, max(pairs, 1) * pair.high + stress) if verdict.unsure else verdict


def best_lossless(search: Search, winner: Trial) -> Trial | None:
    """The best trial that keeps the launch's precision, where the winner does not."""

    def lossy(trial: Trial) -> bool:
        return is_lossy(trial.settings, search.problem.space.knobs, search.problem.deployment)

    return next((trial for trial in search.posterior.finalists() if not lossy(trial)), None) if lossy(winner) else None


def rests_on(verdict: Verdict | None, history: History, trial: int | None) -> bool:
    """Whether a verdict that stands has this trial as its winner or its reference."""
    if verdict is None or verdict.winner is None or history.reference is None:
        return False
    return trial in (verdict.winner, history.reference.number)


def kept_or_replaced(history: History, standing: Verdict | None, new: Verdict) -> Verdict:
    """An exported launch gives way only to a finished confirmation of a better one."""
    if standing is None or standing.winner is None:
        return new
    if new.winner is not None and new.gain and new.finalist == standing.finalist and standing.unsure:
        replaces = new.winner == standing.winner or new.gain.boots > (standing.gain.boots if standing.gain else 0)
    elif history.reference and standing.winner == history.reference.number:
        replaces = new.winner is not None and (new.winner != standing.winner or standing.unsure or not new.unsure)
    else:
        better = new.gain and standing.gain and new.gain.ratio > standing.gain.ratio
        surely = new.gain and standing.gain and new.gain.ratio > standing.gain.high
        wins = new.winner is not None and new.winner == new.finalist != standing.winner
        replaces = bool(wins and better and (new.status == "proved" or standing.unsure or surely))
    if replaces:
        return new
    settling = standing.settling_budget and max(standing.settling_budget, new.settling_budget or 0)
    return standing.but(ended=new.ended, untried=new.untried, settling_budget=settling)


def _without_rival(search: Search, budget: Budget, verdict: Verdict, keeps_limits: bool) -> Verdict:
    history, reference = search.history, search.history.reference
    assert reference
    if verdict.winner is not None and history.trials[0].failure and history.trials[0].measurements:
        # The user's own launch was measured, and then crashed on a plain boot that this one has passed.
        return verdict.but(status="proved")
    best = max(best_candidates(search), key=lambda candidate: candidate.gain, default=None)
    compared = verdict.ended == "exhausted" or best is None or (len(history.trials) > 1 and best.gain < _OPEN_GAIN)
    if compared and (verdict.winner is not None or not keeps_limits):
        return verdict.but(status="no_gain")
    needed = first_plain_boot(search, reference) if compared else least_study(search, best)
    return _with_settling(verdict.but(status="inconclusive"), budget, needed.high)


def _with_settling(verdict: Verdict, budget: Budget, seconds: float) -> Verdict:
    spent = budget.total - budget.left
    # It must differ from the present budget, or a resume would take the study as finished.
    return verdict.but(settling_budget=rounded_up(max(spent + _MARGIN * seconds, budget.total + 1)))


def _number(trial: Trial | None) -> int | None:
    return trial.number if trial else None
