"""A study's verdict in words: the headline, and how sure it is."""

import math

from autotune.measure.statistics import NEGLIGIBLE_GAIN, Gain
from autotune.report.result import Result
from autotune.search.history import Trial
from autotune.search.objective import Objective
from autotune.search.space import describe_settings
from autotune.study.state import Verdict
from autotune.units import counted


def score_text(objective: Objective, score: float) -> str:
    return f"{objective.figure(score)} {objective.unit}"


def gain_text(gain: Gain) -> str:
    """The interval of the ratio, and what it rests on."""
    boots = f"{counted(gain.boots, 'confirming boot')} each" if gain.boots else "the baseline's first boot alone"
    return f"95% interval {gain.low:.2f}x to {gain.high:.2f}x, from {boots}"


def missed_text(trial: Trial) -> str:
    return " and ".join(
        f"{name} by {math.expm1(excess):.0%}" for name, excess in trial.violations.items() if excess > 0
    )


def headline(result: Result) -> str:
    best, reference, verdict = result.best, result.reference, result.verdict
    if best is None or reference is None:
        return _nothing_exported(result)
    score = score_text(result.objective, result.figures(best).score)
    if verdict is None:
        return f"Unfinished. Trial {best.number} leads with {score}, which is not yet confirmed."
    gain = verdict.gain
    if best.number == reference.number and verdict.status != "proved":
        return _launch_stays(result, verdict, reference, score)
    if gain is None or best.number == reference.number:
        return f"Trial {best.number} gives {score}. The baseline failed its plain boot, so no gain can be stated."
    if gain.low == gain.high:
        return f"Trial {best.number} serves {score}, {gain.ratio:.2f}x the baseline's {result.objective.merit_label}."
    before = result.objective.figure(result.figures(reference).score)
    if own_words := result.objective.sentence(score, before):
        return f"{own_words} That is trial {best.number}, at {gain.ratio:.2f}x ({gain_text(gain)})."
    of = result.objective.speed_label
    keeps = "keeps the limits that the baseline misses. It " * bool(reference.miss)
    return f"Trial {best.number} {keeps}gives {score}, {gain.ratio:.2f}x the baseline's {of} ({gain_text(gain)})."


def sureness(result: Result) -> str:
    """One line that starts with the verdict's name. Empty while there is none."""
    if (verdict := result.verdict) is None:
        return ""
    exported = verdict.winner is not None and verdict.winner == verdict.finalist
    if verdict.status == "proved" and verdict.gain and verdict.gain.low == verdict.gain.high:
        meaning = "A plain boot has served a prompt of that length."
    elif verdict.status == "proved":
        meaning = "The improvement is beyond the noise between boots."
    elif verdict.status == "likely":
        meaning = "It is probably better, and is exported, but the boots so far do not prove it."
    elif verdict.status == "no_gain":
        meaning = (
            f"Nothing that was tried is {NEGLIGIBLE_GAIN:.0%} better." if result.best else "No setting helps enough."
        )
    elif exported:
        meaning = "It is exported as the better bet, but the boots disagree too much to tell."
    elif verdict.gain:
        meaning = "The boots so far cannot tell whether that is a gain."
    else:
        meaning = "The study could not tell whether there is a better launch."
    return f"Verdict: {verdict.status}. {meaning}"


def _launch_stays(result: Result, verdict: Verdict, reference: Trial, score: str) -> str:
    whose = _whose(reference)
    if len(result.history.trials) == reference.number + 1:
        standing = "is the only one tried"
    elif result.failed_finalists():
        standing = "is the best that was proved"
    else:
        standing = "is already the best found" if verdict.status == "no_gain" else "stays for now"
    if own_words := result.objective.sentence(score, ""):
        return f"{own_words} {whose} {standing}.{_rival(result, verdict)}"
    return f"{whose} {standing}: {score}.{_rival(result, verdict)}"


def _rival(result: Result, verdict: Verdict) -> str:
    if verdict.finalist is None:
        return ""
    if verdict.gain:
        return f" Trial {verdict.finalist} came out at {verdict.gain.ratio:.2f}x ({gain_text(verdict.gain)})."
    score = score_text(result.objective, result.figures(result.history.trials[verdict.finalist]).score)
    return f" Trial {verdict.finalist} led the search with {score}, but no plain boot has checked it."


def _nothing_exported(result: Result) -> str:
    verdict, trials = result.verdict, result.history.trials
    if (miss := result.nearest_miss()) and not any(trial.status == "complete" for trial in trials):
        nearest = f"trial {miss.number} ({describe_settings(miss.settings)})"
        alone = ", even at the lightest load" * result.objective.chooses_load
        return f"No setting keeps the limits{alone}. The nearest is {nearest}, which misses {missed_text(miss)}."
    if verdict is None:
        return "Unfinished, and no trial has been measured yet."
    if not verdict.settling_budget:
        return "No launch could be proved."
    if result.reference is None:
        return f"The budget ran out before {'a repaired launch' if trials else 'the baseline'} was measured."
    own, rival = _own_score(result, result.reference), _rival(result, verdict)
    unchecked = _whose(result.reference).lower() if verdict.gain else "a launch"
    return f"The budget ran out before {unchecked} could be checked for export.{own}{rival}"


def _own_score(result: Result, reference: Trial) -> str:
    if reference.status != "complete":
        return ""
    return f" {_whose(reference)} gave {score_text(result.objective, result.figures(reference).score)}."


def _whose(reference: Trial) -> str:
    return "The repaired launch" if reference.settings else "Your launch"
