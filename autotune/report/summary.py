"""A study's answer: what to run, how much better that is, what changed, what it gives up, and what to do next."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from autotune.engine import knobs
from autotune.measure.slo import requests_for_percentile
from autotune.report.best_files import run_command
from autotune.report.depths import depth_table
from autotune.report.doubts import result_doubts, workload_doubts
from autotune.report.export import conditions
from autotune.report.kernels import KERNELS_NOTE, TIME_NOTE, kernel_table, time_table
from autotune.report.menu import menu_table
from autotune.report.remarks import cost_remarks, failure_remarks, limit_remarks, remarks, untried_lines
from autotune.report.result import Figures, Result
from autotune.report.verdict_text import finalist_lines, headline, offer_text, sureness
from autotune.search.changes import Contribution, contributions
from autotune.search.history import Trial
from autotune.search.space import shown_value
from autotune.study.decisions.budget import rounded_up
from autotune.units import GIB, counted, format_budget, format_figure, format_seconds

Row = tuple[str, ...]


class Table(NamedTuple):
    title: str
    rows: list[Row]
    """The heading, and then the rows."""
    numbers: tuple[int, ...] = ()
    """The columns that hold numbers."""
    note: str = ""
    matters: bool = False
    """Whether it belongs with the answer, as far as the screen has room."""


@dataclass
class Summary:
    headline: str
    verdict: str
    command: str = ""
    """The command that starts the exported launch."""
    changes: list[Row] = field(default_factory=list)
    """A heading, and each knob that changes, with both values and what the change brought."""
    costs: list[str] = field(default_factory=list)
    """What the launch gives up, or why there is none, and whatever else must be known before it is run."""
    warnings: list[str] = field(default_factory=list)
    commands: list[tuple[str, str]] = field(default_factory=list)
    """The commands to run next, each after what it is for."""
    tables: list[Table] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)
    details: str = ""
    """The command that shows all of it."""


def summarize(result: Result, folder: Path) -> Summary:
    best, reference, progress = result.best, result.reference, result.state.progress
    summary = Summary(headline(result), sureness(result), untried=untried_lines(result))
    summary.details = shlex.join(["autotune", "show", str(folder)])
    summary.warnings = [*result_doubts(result), *workload_doubts(result.state), *progress.notes]
    shown = best or result.nearest_miss()
    if best and reference:
        summary.command = run_command(result, best, folder, "best") * bool(result.verdict)
        summary.costs = cost_remarks(result, best, reference)
        summary.remarks = [*remarks(result, best, reference), conditions(result, best)]
    elif reference and shown:
        summary.costs = limit_remarks(result, shown)
    else:
        summary.costs, summary.remarks = failure_remarks(result, folder), finalist_lines(result)
    if reference and shown:
        sides = {"repaired" if reference.settings else "baseline": reference}
        sides |= {"best" if best else "nearest": shown} if shown.number != reference.number else {}
        summary.changes, summary.tables = _changes(result, sides), _tables(result, sides)
    summary.costs += filter(None, [offer_text(result)])
    trials, boots = counted(len(result.history.trials), "trial"), counted(len(result.history.boots), "boot")
    summary.remarks.append(f"The study made {trials} on {boots} in {format_seconds(progress.spent)}.")
    summary.commands = [*_other_launches(result, folder), *_resume_commands(result, folder)]
    return summary


def _other_launches(result: Result, folder: Path) -> list[tuple[str, str]]:
    commands, source, best = [], result.state.definition.source, result.best
    if source and best and best.settings and result.verdict:
        own = Path(source).relative_to(Path.cwd()) if Path(source).is_relative_to(Path.cwd()) else source
        words = ["autotune", "export", str(folder), "--format", "source", "-o", str(own), "--force"]
        commands.append(("To write it into your file (add --trial 0 to roll back)", shlex.join(words)))
    if lossless := result.lossless_export():
        commands.append(("To lose no precision", run_command(result, lossless, folder, "lossless")))
    if result.candidate:
        commands.append(("To try the candidate", run_command(result, result.candidate, folder, "candidate")))
    return commands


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


def _changes(result: Result, sides: dict[str, Trial]) -> list[Row]:
    """Each knob in which a launch differs from the user's. Changes that were never measured apart share one figure."""
    reference, other = next(iter(sides.values())), next(reversed(sides.values()))
    changed = result.changes(other) | other.settings
    brought = {name: "a repair" for name, value in reference.settings.items() if other.settings.get(name) == value}
    given, repaired, ours = (result.deployment.shape(each).share for each in ({}, reference.settings, other.settings))
    # A lower share brings no speed, whichever changes it was measured with.
    frees = {knobs.SHARE} & (other.settings.keys() - brought.keys()) if ours <= min(given, repaired) else set()
    for change in contributions(result.problem, result.history, other.settings) if other is not reference else ():
        shown = [name for name in change.knobs if name in changed and name not in frees]
        if new := [name for name in shown if name not in brought]:
            others = " and ".join(name for name in shown if name in brought)
            text = _contribution_text(result, change) + f", together with {others}" * bool(others)
            brought |= {new[0]: text} | dict.fromkeys(new[1:], "(part of the above)")
    brought |= dict.fromkeys(frees, "leaves memory free")
    rows = []
    for name in brought | changed:
        own = 1 if name == knobs.REPLICAS else result.deployment.given(name)
        rows.append((name, shown_value(own, name), shown_value(changed.get(name, own), name), brought.get(name, "")))
    return [("setting", "yours", "new", "gain in the search"), *rows] if rows else []


def _contribution_text(result: Result, change: Contribution) -> str:
    if abs(change.context - 1) < 0.005:
        return f"{change.speed:.2f}x the {result.objective.speed_label}"
    return f"{change.context:.2f}x the context" + f", {change.speed:.2f}x the speed" * (abs(change.speed - 1) > 0.05)


def _tables(result: Result, sides: dict[str, Trial]) -> list[Table]:
    limits = [
        (
            f"{slo.metric}_{slo.statistic}, ms (limit {slo.limit_ms:g})",
            *(f"{result.observed_ms(trial, slo):,.1f}" for trial in sides.values()),
        )
        for slo in result.objective.slos
    ]
    figures = [("", *sides), *limits, *figure_rows(result, [result.figures(trial) for trial in sides.values()])]
    deep = result.state.workload.converses or not result.objective.scores_workload
    menu_note = "No other trial beats these on context, speed and quality at once. `resume --confirm N` exports one."
    depth_note = "One request alone: the time to its first token, and the speed of the rest."
    tables = [
        Table("Other choices", menu_table(result), (0, 1, 2), menu_note, matters=True),
        Table("Speed by depth", depth_table(result, sides), (1, 2), depth_note, matters=deep),
        Table("Figures", figures, (1, 2)),
        Table("Kernels", kernel_table(result), (1,), KERNELS_NOTE),
        Table("Where a step's time goes", time_table(result), (1, 2), TIME_NOTE),
    ]
    return [table for table in tables if table.rows]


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
