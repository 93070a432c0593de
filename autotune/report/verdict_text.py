"""A study's verdict in words: the headline, and how sure it is."""

import math

from autotune.measure.statistics import NEGLIGIBLE_GAIN, Gain
from autotune.report.depths import slow_at_depth
from autotune.report.result import Result
from autotune.search.history import Trial
from autotune.search.objective import Objective
from autotune.search.repairs import pins_in_the_way
from autotune.search.space import describe_settings
from autotune.study.verdict import Finding, Verdict
from autotune.units import counted

_FLOORS = {"context": "context", "speed": "speed", "headroom": "free GPU memory"}


def score_text(objective: Objective, score: float) -> str:
    return f"{objective.figure(score)} {objective.unit}"


def gain_text(gain: Gain) -> str:
    """The interval of the ratio, and what it rests on."""
    boots = f"{counted(gain.boots, 'confirming boot')} of each" if gain.boots else "boots of the search"
    return f"95% interval {gain.low:.2f}x to {gain.high:.2f}x, from {boots}"


def missed_text(trial: Trial) -> str:
    """The limits that a trial misses, to follow the word "misses"."""

    def missed(name: str, excess: float) -> str:
        if name in _FLOORS:
            return f"the required {_FLOORS[name]} (it has {math.exp(-excess):.0%} of it)"
        return f"the limit {name} by {math.expm1(excess):.0%}" if "<" in name else name

    return " and ".join(missed(name, excess) for name, excess in trial.violations.items() if excess > 0)


def headline(result: Result) -> str:
    """The result in a sentence or two. If the user's launch fails under some kind of traffic, that comes first."""
    death = result.own_death()
    return (
        f"Your launch fails under {death.traffic} ({death.cause}). " if death else ""
    ) + f"{_outcome(result)} {slow_at_depth(result)}".strip()


def _outcome(result: Result) -> str:
    best, reference, verdict = result.best, result.reference, result.verdict
    if best is None or reference is None:
        return _nothing_exported(result)
    score = score_text(result.objective, result.figures(best).score)
    if verdict is None:
        return f"Unfinished. Trial {best.number} leads with {score}, which is not yet confirmed."
    gain = verdict.gain
    if best.number == reference.number and not _own_launch_crashed(result):
        return _launch_stays(result, verdict, reference, score)
    if gain is None or best.number == reference.number:
        return f"Trial {best.number} gives {score}. The baseline failed, so no gain can be stated."
    if gain.is_exact:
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
    return f"Verdict: {verdict.status}. {_meaning(result, verdict)}"


def finalist_lines(result: Result) -> list[str]:
    """A line for each finalist, in their order, with all that the rule for the winner takes from it."""
    findings = result.verdict.findings if result.verdict else ()
    lines = [f"Finalist trial {f.trial}{' (lossy)' * f.lossy} {_finding_text(f)}." for f in findings]
    if lines and (reference := result.reference) and reference.number not in result.confirmed:
        if result.history.failed_under_stress(reference):
            lines.append("The baseline failed its soak.")
        elif reference.settings:
            lines.append("The baseline, a repair of your launch, has not been shown to be safe.")
    return lines


def offer_text(result: Result) -> str:
    """The candidate and its odds, which are those of its closest comparison."""
    verdict, candidate = result.verdict, result.candidate
    if verdict is None or candidate is None:
        return ""
    gain = min(next(f for f in verdict.findings if f.trial == candidate.number).gains, key=lambda gain: gain.chance)
    return (
        f"Trial {candidate.number} is safe and leads by {gain.ratio:.2f}x, with a chance of {_chance(gain)} that it is "
        f"truly better. That is too unsure to export, so it is offered as the candidate: "
        f"{describe_settings(candidate.settings)}."
    )


def _finding_text(finding: Finding) -> str:
    if finding.safety != "safe":
        return "failed its plain boot" if finding.safety == "failed" else "has had no plain boot"
    against = {"the baseline": finding.gain} | {f"trial {number}": gain for number, gain in finding.over_rivals.items()}
    gains = (
        f"{gain.ratio:.2f}x {whom} ({gain.status}" + f", chance {_chance(gain)}" * (not gain.is_exact) + ")"
        for whom, gain in against.items()
        if gain
    )
    return "; ".join(["is safe", *gains])


def _chance(gain: Gain) -> str:
    """The chance as a percentage. It is rounded down, so that it never reads as `likely` when it is not."""
    return f"{min(math.floor(100 * gain.chance), 99)}%"


def _meaning(result: Result, verdict: Verdict) -> str:
    if verdict.reason == "choice":
        return "It is exported because you chose it, and it has passed a plain boot and the soak."
    if verdict.reason == "limit":
        assert result.reference
        doubt = ", but noise may explain that" * (verdict.status != "proved")
        return (
            f"It is exported because it keeps the limits. The baseline misses {missed_text(result.reference)}{doubt}."
        )
    if verdict.reason == "failure" or (result.best and _own_launch_crashed(result) and verdict.reason is None):
        return "It is exported because your launch fails, and this one has passed a plain boot."
    if verdict.status == "proved":
        exact = verdict.gain and verdict.gain.is_exact
        return (
            "A plain boot has served a prompt of that length."
            if exact
            else "The improvement is beyond the noise between boots."
        )
    if verdict.status == "likely":
        return "It is probably better, and is exported, but the boots so far do not prove it."
    if verdict.status == "no_gain":
        what = "held up" if result.failed_finalists() else "was tried"
        return f"Nothing that {what} is {NEGLIGIBLE_GAIN:.0%} better." if result.best else "No setting helps enough."
    if result.reference is None:
        return "No launch served, so there is nothing to compare."
    if verdict.gain and verdict.needs_confirming:
        return "The boots so far cannot tell whether that is a gain."
    return "The study ended before it could show that a better launch exists, or that none does."


def _own_launch_crashed(result: Result) -> bool:
    """Whether the user's launch was measured, and then failed a plain boot."""
    return bool(result.history.trials[0].failure and result.history.trials[0].measurements)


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
    if (finalist := verdict.finalist) is None:
        return ""
    if verdict.gain:
        return f" Trial {finalist.trial} came out at {verdict.gain.ratio:.2f}x ({gain_text(verdict.gain)})."
    score = score_text(result.objective, result.figures(result.history.trials[finalist.trial]).score)
    return f" Trial {finalist.trial} led the search with {score}, but no plain boot has checked it."


def _nothing_exported(result: Result) -> str:
    verdict, trials = result.verdict, result.history.trials
    if (miss := result.nearest_miss()) and not any(trial.status == "complete" for trial in trials):
        nearest = f"trial {miss.number} ({describe_settings(miss.settings)})"
        alone = ", even at the lightest load" * result.objective.chooses_load
        return f"No setting keeps the limits{alone}. The nearest is {nearest}, which misses {missed_text(miss)}."
    if verdict is None:
        return "Unfinished, and no trial has been measured yet."
    if not verdict.settling_budget:
        if not (failure := trials[0].failure if trials and result.reference is None else None):
            return "No launch could be proved."
        pins = " or ".join(pins_in_the_way(result.problem, failure, result.history.facts(trials[0])))
        cure = f" A change of {pins} may cure it, which your --pin forbids." * bool(pins)
        return f"Your launch fails ({failure.cause}), and no repair served.{cure}"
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
