"""A study as one HTML page, from the templates beside this file."""

import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2

from autotune.report.analysis import limits_grid, memory_use
from autotune.report.result import Result
from autotune.report.setup import setup_rows
from autotune.report.study_charts import study_charts
from autotune.report.summary import Table, summarize
from autotune.search.history import Trial
from autotune.search.space import describe_settings

_LEAST_CELLS = 4
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autotune.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def render_page(result: Result, folder: Path) -> str:
    return render(
        "study.html",
        title=f"{Path(result.deployment.launch.model).name}, tuned for {result.objective.name}",
        summary=summarize(result, folder),
        charts=study_charts(result) if result.reference else [],
        heat_map=_heat_map(result),
        unit=result.objective.unit,
        memory=_memory(result),
        failures=_failures(result),
        trials=_trials(result, folder),
        setup=setup_rows(result.state),
    )


def _heat_map(result: Result) -> dict[str, Any] | None:
    """The scores by batch limits, each with its heat from 0 to 1. None where too few were tried."""
    tried = limits_grid(result, result.best) if result.best else {}
    scores = {limits: trial.score for limits, trial in tried.items() if trial.score}
    if len(scores) < _LEAST_CELLS or (low := min(scores.values())) == (high := max(scores.values())):
        return None
    coldest = high if result.objective.direction == "minimize" else low
    seqs, tokens = (sorted({limits[axis] for limits in scores}) for axis in (0, 1))
    cells = {limits: (score, abs(score - coldest) / (high - low)) for limits, score in scores.items()}
    return {"seqs": seqs, "tokens": tokens, "cells": cells}


def _memory(result: Result) -> dict[str, dict[str, float]]:
    if not (result.best and result.reference and result.deployment.gpus):
        return {}
    sides = {"baseline": result.reference} | ({"best": result.best} if result.best is not result.reference else {})
    uses = {name: memory_use(result, trial) for name, trial in sides.items()}
    return uses if all(parts["weights"] for parts in uses.values()) else {}


def _failures(result: Result) -> list[dict[str, Any]]:
    by_cause: dict[str, list[Trial]] = defaultdict(list)
    for trial in result.history.trials:
        if trial.failure:
            by_cause[trial.failure.cause].append(trial)
    return [
        {"failure": trials[0].failure, "trials": [t.number for t in trials], "advice": result.advice(trials[0])}
        for trials in by_cause.values()
    ]


def _trials(result: Result, folder: Path) -> Table:
    def row(trial: Trial) -> tuple[str, ...]:
        numbers = [""] * 4
        if trial.score:
            of = result.figures(trial)
            score = f"{of.score:,.{result.objective.decimals}f}"
            numbers = [score, f"{of.ttft_p95_ms:,.0f}", f"{of.tpot_p95_ms:,.1f}", f"{of.context:,}"]
        return str(trial.number), result.standing(trial), *numbers, describe_settings(trial.settings)

    head = ("trial", "status", result.objective.unit, "first token p95, ms", "each token p95, ms", "context", "changes")
    export = shlex.join(["autotune", "export", str(folder), "--trial", "N"])
    note = f"Click a heading to sort. A confirmed trial shows the figures of its confirming boots. To get one: {export}"
    return Table("Trials", [head, *map(row, result.history.trials)], (0, 2, 3, 4, 5), note)
