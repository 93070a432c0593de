"""The few lines that a study ends with: what to change, how much better, at what cost, and what to run."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from autotune.engine import knobs
from autotune.measure.slo import requests_for_percentile
from autotune.report.best_files import run_command
from autotune.report.doubts import result_doubts, workload_doubts
from autotune.report.export import conditions
from autotune.report.kernels import kernel_table, time_table
from autotune.report.remarks import failure_remarks, limit_remarks, remarks, untried_lines
from autotune.report.result import Figures, Result
from autotune.report.verdict_text import finalist_lines, headline, offer_text, sureness
from autotune.search.history import Trial
from autotune.search.space import shown_value
from autotune.study.decisions.budget import rounded_up
from autotune.units import GIB, counted, format_budget, format_figure, format_seconds

Row = tuple[str, ...]


@dataclass
class Summary:
    headline: str
    verdict: str
    table: list[Row] = field(default_factory=list)
    """A heading, each knob that changes, and the figures; for the baseline too, where it differs."""
    kernels: list[Row] = field(default_factory=list)
    time: list[Row] = field(default_factory=list)
    """The table of where a step's time goes. Like that of the kernels, it has a heading."""
    remarks: list[str] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    commands: list[tuple[str, str]] = field(default_factory=list)
    """The commands to run next, each after what it is for."""


def summarize(result: Result, folder: Path) -> Summary:
    best, reference, progress = result.best, result.reference, result.state.progress
    summary = Summary(headline(result), sureness(result), untried=untried_lines(result))
    summary.warnings = [*progress.notes, *workload_doubts(result.state), *result_doubts(result)]
    summary.kernels, summary.time = kernel_table(result), time_table(result)
    if best and reference:
        summary.table, summary.remarks = _table(result, reference, best, "best"), remarks(result, best, reference)
        summary.remarks.append(conditions(result, best))
    elif reference and (miss := result.nearest_miss()):
        summary.table, summary.remarks = _table(result, reference, miss, "nearest"), limit_remarks(result, miss)
    else:
        summary.remarks = [*finalist_lines(result), *failure_remarks(result, folder)]
    summary.remarks += filter(None, [offer_text(result)])
    trials, boots = counted(len(result.history.trials), "trial"), counted(len(result.history.boots), "boot")
    summary.remarks.append(f"{trials} on {boots} in {format_seconds(progress.spent)}.")
    summary.commands = _resume_commands(result, folder)
    if result.candidate:
        summary.commands.append(("To try the candidate", run_command(result, result.candidate, folder, "candidate")))
    if lossless := result.lossless_export():
        summary.commands.append(("To lose no precision", run_command(result, lossless, folder, "lossless")))
    if best and result.verdict:
        summary.commands.append(("Run it with", run_command(result, best, folder, "best")))
    return summary


def _resume_commands(result: Result, folder: Path) -> list[tuple[str, str]]:
    resume, verdict = f"autotune resume {shlex.quote(str(folder))}", result.verdict
    if verdict is None or not result.finished:
        return [("The study is running, or was stopped. To go on", resume)]
    more_trials = f" --trials {2 * max(len(result.history.trials), 3)}" * (verdict.ended == "trials")
    if verdict.needs_confirming:
        budget = f" --budget {format_budget(verdict.settling_budget)}" if verdict.settling_budget else ""
        steps = [("To settle it, with confirming boots only", resume + budget)]
        if verdict.settling_budget and verdict.ended == "budget":
            # What the budget left untried may gain more than the finalist does.
            larger = format_budget(rounded_up(verdict.settling_budget + result.state.budget))
            steps.append(("To search on as well", f"{resume} --budget {larger}"))
        return steps
    if verdict.settling_budget:
        return [("To settle it", f"{resume} --budget {format_budget(verdict.settling_budget)}{more_trials}")]
    if verdict.ended == "budget":
        return [("To search on", f"{resume} --budget {format_budget(rounded_up(2 * result.state.budget))}")]
    return [("To search on", resume + more_trials)] if more_trials else []


def _table(result: Result, reference: Trial, other: Trial, title: str) -> list[Row]:
    sides = [reference] if other.number == reference.number else [reference, other]
    heading = ("", "repaired" if reference.settings else "baseline", title)[: len(sides) + 1]

    def value(trial: Trial, name: str) -> str:
        own = 1 if name == knobs.REPLICAS else result.deployment.given(name)
        return shown_value((result.changes(trial) | trial.settings).get(name, own), name)

    changed = result.changes(reference) | result.changes(other)
    changes = [(name, *(value(trial, name) for trial in sides)) for name in changed]
    limits = [
        (
            f"{slo.metric}_{slo.statistic}, ms (limit {slo.limit_ms:g})",
            *(f"{result.observed_ms(t, slo):,.1f}" for t in sides),
        )
        for slo in result.objective.slos
    ]
    return [heading, *changes, *limits, *figure_rows(result, [result.figures(trial) for trial in sides])]


def figure_rows(result: Result, sides: list[Figures]) -> list[Row]:
    several_gpus, objective = len(result.deployment.gpus) > 1, result.objective
    tail = (
        "p95"
        if objective.chooses_load or result.state.workload.requests >= requests_for_percentile("p95")
        else "p95 (few requests)"
    )
    rows: list[tuple[str, Callable[[Figures], float | None], Callable[[float], str]]] = [
        ("Throughput, tok/s", lambda side: side.throughput if objective.scores_workload else None, format_figure),
        ("Per GPU, tok/s", lambda side: side.throughput / side.gpus if several_gpus else None, format_figure),
        (objective.score_label, lambda side: side.score if objective.score_label else None, objective.figure),
        ("Single stream, tok/s", lambda side: side.single_stream, format_figure),
        (f"First token {tail}, ms", lambda side: side.ttft_p95_ms, format_figure),
        (f"Each token {tail}, ms", lambda side: side.tpot_p95_ms, format_figure),
        ("Context, tokens", lambda side: side.context, "{:,}".format),
        ("KV cache, tokens", lambda side: side.cache_tokens, "{:,}".format),
        ("GPU memory free, GiB", lambda side: side.free_bytes and side.free_bytes / GIB, "{:.1f}".format),
        ("Tokens per joule", lambda side: side.tokens_per_joule, "{:.2f}".format),
    ]
    return [
        (label, *("-" if value is None else show(value) for value in map(read, sides)))
        for label, read, show in rows
        if read(sides[-1]) is not None
    ]
