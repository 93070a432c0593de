"""The few lines that a study ends with: what to change, how much better, at what cost, and what to run."""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from autotune.report.analysis import context_tradeoff
from autotune.report.doubts import result_doubts
from autotune.report.export import run_command
from autotune.report.result import Figures, Result
from autotune.search.history import Trial
from autotune.search.objective import Objective
from autotune.search.space import describe_settings, shown_value, value_text
from autotune.units import GIB, format_seconds

Row = tuple[str, str, str]


@dataclass
class Summary:
    headline: str
    changes: list[Row] = field(default_factory=list)
    """Each knob, before and after."""
    figures: list[Row] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    command: str = ""


def summarize(result: Result, folder: Path) -> Summary:
    best, reference = result.best, result.reference
    if best is None or reference is None:
        return Summary(
            _nothing_usable(result),
            remarks=_failure_remarks(result, folder),
            warnings=list(result.state.progress.notes),
        )
    return Summary(
        headline=_headline(result, best, reference),
        changes=[
            (name, shown_value(result.deployment.given(name)), shown_value(value))
            for name, value in best.settings.items()
        ],
        figures=_figure_rows(result, result.figures(reference), result.figures(best)),
        remarks=_remarks(result, best, reference, folder),
        warnings=[*result.state.progress.notes, *result_doubts(result)],
        command=run_command(result.launch(best), folder) if result.verdict else "",
    )


def score_text(objective: Objective, score: float) -> str:
    return f"{score:,.{0 if score >= 100 else 1}f} {objective.unit}"


def _headline(result: Result, best: Trial, reference: Trial) -> str:
    score, verdict = score_text(result.objective, result.figures(best).score), result.verdict
    if verdict is None:
        return f"Unfinished. Trial {best.number} leads with {score}, which is not yet confirmed."
    gain = verdict.gain
    overruled = [trial.number for trial in result.failed_finalists()]
    if best.number == reference.number and min(overruled, default=math.inf) > reference.number:
        whose = "Your launch" if not reference.settings else "The repaired launch"
        tried = "already the best found" if len(result.history.trials) > 1 else "the only one tried"
        tried = f"{'the best that was proved' if overruled else tried}: {score}"
        rival = (
            f" Trial {verdict.finalist} came out at {gain.ratio:.2f}x, which is within noise or worse." if gain else ""
        )
        return f"{whose} is {tried}.{rival}"
    if gain is None or best.number == reference.number:
        return f"Trial {best.number} gives {score}. The baseline failed its plain boot, so no gain can be stated."
    if gain.low == gain.high:
        return f"Trial {best.number} serves {score}, {gain.ratio:.2f}x the baseline's context."
    sure = f"95% interval {gain.low:.2f}x to {gain.high:.2f}x, from {gain.boots} fresh boots each"
    if gain.boots == 1:
        why = (
            "one boot each, as the baseline misses a limit"
            if reference.miss
            else "the budget allowed only one boot each"
        )
        sure = f"about {gain.low:.2f}x to {gain.high:.2f}x; {why}"
    of = "speed at the same context" if result.objective.name == "context" else "speed"
    return f"Trial {best.number} gives {score}, {gain.ratio:.2f}x the baseline's {of} ({sure})."


def _figure_rows(result: Result, before: Figures, after: Figures) -> list[Row]:
    rows: list[tuple[str, Callable[[Figures], float | None], str]] = [
        ("Throughput, tok/s", lambda side: side.throughput, ",.1f"),
        (
            "Per GPU, tok/s",
            lambda side: side.throughput / side.gpus if len(result.deployment.gpus) > 1 else None,
            ",.1f",
        ),
        ("Mean latency, ms", lambda side: side.score if result.objective.name == "latency" else None, ",.0f"),
        ("Single stream, tok/s", lambda side: side.single_stream, ",.1f"),
        ("First token p95, ms", lambda side: side.ttft_p95_ms, ",.0f"),
        ("Each token p95, ms", lambda side: side.tpot_p95_ms, ",.1f"),
        ("Context, tokens", lambda side: side.context, ","),
        ("KV cache, tokens", lambda side: side.cache_tokens, ","),
        ("GPU memory free, GiB", lambda side: side.free_bytes and side.free_bytes / GIB, ".1f"),
        ("Tokens per joule", lambda side: side.tokens_per_joule, ".2f"),
    ]
    return [
        (label, *("-" if value is None else format(value, style) for value in (read(before), read(after))))  # type: ignore[misc]
        for label, read, style in rows[result.objective.name == "context" :]
        if read(after) is not None
    ]


def _remarks(result: Result, best: Trial, reference: Trial, folder: Path) -> list[str]:
    remarks, verdict, first = [], result.verdict, result.history.trials[0]
    if first.failure and reference.settings:
        remarks.append(
            f"Your launch failed ({first.failure.cause}): {first.failure.evidence} The baseline here is the first "
            f"launch that works, trial {reference.number}: {describe_settings(reference.settings)}."
        )
    for trial in result.failed_finalists():
        if trial.number and trial.failure:
            remarks.append(f"Trial {trial.number} failed its plain boot ({trial.failure.cause}), and is ruled out.")
    if reference.miss > 0:
        remarks.append(f"The baseline misses {_missed(reference)}.")
    remarks.append(
        "Lossy: it keeps numbers at a lower precision than your launch." if result.lossy(best) else "Lossless."
    )
    if result.state.yardstick.checks_output and verdict:
        remarks[-1] += " Its answers passed the output check, before and after the load."
    if verdict and verdict.lossless is not None:
        other = result.history.trials[verdict.lossless]
        proved = "confirmed" if other.number in result.confirmed else "screened only; there was no time to confirm it"
        score = score_text(result.objective, result.figures(other).score)
        remarks.append(f"Best lossless: trial {other.number}, {score} ({proved}): {describe_settings(other.settings)}.")
    if result.objective.name == "context" and len(front := context_tradeoff(result)) > 1:
        pairs = (
            f"{t.context:,} tokens at {result.figures(t).single_stream or 0:,.1f} tok/s (trial {t.number})"
            for t in front
        )
        remarks.append(f"Context against speed: {'; '.join(pairs)}.")
    if verdict and (untried := _untried(result)):
        remarks.append(f"Not tried, being equal in effect to a trial, ruled out, or past the budget: {untried}.")
    took = format_seconds(result.state.progress.spent)
    spent = f"{len(result.history.trials)} trials on {len(result.history.boots)} boots in {took}."
    if (
        verdict
        and verdict.ended == "budget"
        and len({trial.boot for trial in result.history.trials if trial.score}) == 1
    ):
        spent += " The budget left no room for a second boot of the search."
    if verdict and verdict.ended == "exhausted":
        return [*remarks, f"{spent} Nothing was left that promised a gain."]
    more = "" if verdict is None else " --trials N" if verdict.ended == "trials" else " --budget T"
    return [*remarks, f"{spent} To search on: autotune resume {shlex.quote(str(folder))}{more}"]


def _untried(result: Result) -> str:
    """The values that the user listed and no trial has."""
    missing = []
    for name, knob in result.problem.space.knobs.items():
        held = {value_text(result.problem.holds(name, trial.settings)) for trial in result.history.trials}
        if knob.asked and (values := [text for text in map(value_text, knob.values) if text not in held]):
            missing.append(f"{name}={','.join(values[:8])}{',...' * (len(values) > 8)}")
    return " ".join(missing)


def _missed(trial: Trial) -> str:
    return " and ".join(
        f"{name} by {math.expm1(excess):.0%}" for name, excess in trial.violations.items() if excess > 0
    )


def _nothing_usable(result: Result) -> str:
    if miss := result.nearest_miss():
        nearest = f"trial {miss.number} ({describe_settings(miss.settings)})"
        return f"No setting keeps the limits. The nearest is {nearest}, which misses {_missed(miss)}."
    return "No launch could be proved." if result.verdict else "Unfinished, and no trial has been measured yet."


def _failure_remarks(result: Result, folder: Path) -> list[str]:
    latest = {trial.failure.cause: (trial, trial.failure) for trial in result.history.trials if trial.failure}
    return [
        f"Trial {trial.number} failed ({cause}): {failure.evidence} {result.advice(trial)}"
        + (f" Log: {folder}/logs/boot-{trial.boot}.log" if trial.boot is not None else "")
        for cause, (trial, failure) in latest.items()
    ]
