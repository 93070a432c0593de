"""A study as one HTML page. Every text passes through `escape` in the small builders at the end."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from statistics import fmean

from autotune.report.analysis import limits_grid, memory_use, pareto_front
from autotune.report.charts import Dot, scatter
from autotune.report.kernels import KERNELS_NOTE, TIME_NOTE
from autotune.report.remarks import contribution_text
from autotune.report.result import Result
from autotune.report.setup import setup_rows
from autotune.report.summary import summarize
from autotune.report.tradeoff import TRADEOFF_NOTE, tradeoff_chart
from autotune.search.changes import contributions
from autotune.search.history import Trial
from autotune.search.space import describe_settings


def render_page(result: Result, folder: Path) -> str:
    summary, best, reference = summarize(result, folder), result.best, result.reference
    title = f"autotune: {Path(result.deployment.launch.model).name}, {result.objective.name}"
    remarks = [*map(_paragraph, summary.remarks), *(_paragraph(text, "warning") for text in summary.warnings)]
    remarks += [f"{_paragraph(f'{purpose}:')}<pre>{escape(command)}</pre>" for purpose, command in summary.commands]
    diff = _table(summary.table[0], summary.table[1:], (1, 2)) if summary.table else ""
    untried = _section("Not tried", "", "".join(map(_paragraph, summary.untried))) if summary.untried else ""
    panels = _charts(result, folder) if reference else []
    if best and reference:
        panels += [_contributions(result, best), _heat_map(result, best), _memory(result, best, reference)]
    for heading, note, rows in (("Kernels", KERNELS_NOTE, summary.kernels), ("A step's time", TIME_NOTE, summary.time)):
        numbers = (1,) if rows is summary.kernels else (1, 2)
        panels += [_section(heading, note, _table(rows[0], rows[1:], numbers))] if rows else []
    style, script = (Path(__file__).with_suffix(suffix).read_text(encoding="utf-8") for suffix in (".css", ".js"))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{style}</style>
{_paragraph(title, "soft")}<h1>{escape(summary.headline)}</h1>{_paragraph(summary.verdict)}
<div class="columns">{diff}<div>{"".join(remarks)}</div></div>
<div class="columns">{"".join(panels)}</div>
{untried}{_failures(result)}{_trials(result, folder)}
{_section("Setup", "", _table((), setup_rows(result.state)))}
<script>{script}</script></html>
"""


def _charts(result: Result, folder: Path) -> list[str]:
    objective = result.objective
    roles: dict[int, str] = {}
    for trial, role in ((result.best, "best"), (result.reference, "baseline")):
        roles |= {trial.number: role} if trial else {}
    # A baseline that stays is not called the best, since unconfirmed trials may lie above it.
    names = {"best": "winner" if result.verdict else "leader", "baseline": "baseline"}
    key = " ".join(f'<span class="{role}">●</span> {name}' for role, name in names.items() if role in roles.values())
    measured = [trial for trial in result.history.trials if trial.score]

    def dot(trial: Trial, x: float, y: float) -> Dot:
        return Dot(x, y, f"Trial {trial.number}: {describe_settings(trial.settings)}", roles.get(trial.number, ""))

    figures = [(trial, result.figures(trial)) for trial in measured]
    loads = [dot(trial, of.e2e_p95_ms, of.throughput) for trial, of in figures]
    lengths = [dot(t, t.context or 0, fmean(m.stream_speed for m in result.measurements(t))) for t in measured]
    scores = [dot(trial, trial.gpu_seconds / 60, trial.score or 0) for trial in measured]
    leaders: list[Dot] = []
    for trial, score in zip(measured, scores, strict=True):
        if trial.status == "complete":
            pick = min if objective.direction == "minimize" else max
            leaders.append(score._replace(y=pick([score.y, *(leader.y for leader in leaders[-1:])])))
    front = "A line joins the Pareto front, where several trials are unbeaten on both counts."
    charts = [
        ("One user against all", TRADEOFF_NOTE, tradeoff_chart(result, roles, folder)),
        (
            "Throughput against latency",
            front,
            scatter(loads, pareto_front(loads, lambda dot: (-dot.x, dot.y)), "request latency p95, ms", "tok/s"),
        ),
        (
            "Context against speed",
            front,
            scatter(
                lengths,
                pareto_front(lengths, lambda dot: (dot.x, dot.y)),
                "context, tokens",
                "tok/s of each request under the load",
            ),
        ),
        (
            "Best so far",
            "Scores as the search saw them, before confirmation.",
            scatter(scores, leaders, "GPU minutes", objective.unit),
        ),
    ]
    return [_section(title, note, f'{chart}<p class="soft">{key}</p>') for title, note, chart in charts if chart]


def _contributions(result: Result, best: Trial) -> str:
    rows = [
        (" + ".join(change.knobs), contribution_text(result, change), str(change.pairs))
        for change in contributions(result.problem, result.history, best.settings)
    ]
    note = (
        "With the change against without it, in pairs of trials that differ in nothing else. "
        "Changes that were never measured apart share a row."
    )
    return (
        _section("What each change contributed", note, _table(("change", "effect", "pairs"), rows, (1, 2)))
        if rows
        else ""
    )


def _heat_map(result: Result, best: Trial) -> str:
    grid = limits_grid(result, best)
    seqs, tokens = (sorted({limits[axis] for limits in grid}) for axis in (0, 1))
    scores = [trial.score for trial in grid.values() if trial.score]
    low, span = min(scores), max(scores) - min(scores) or 1

    def cell(trial: Trial | None) -> str:
        if trial is None or not trial.score:
            return f'<td class="number soft">{trial.status if trial else ""}</td>'
        heat = (trial.score - low) / span
        alpha = 0.1 + 0.55 * (1 - heat if result.objective.direction == "minimize" else heat)
        return f'<td class="number" style="background: rgb(42 157 120 / {alpha:.2f})">{trial.score:,.0f}</td>'

    head = "".join(f'<th class="number">{budget:,}</th>' for budget in tokens)
    rows = "".join(f"<tr><th>{n}</th>{''.join(cell(grid.get((n, budget))) for budget in tokens)}</tr>" for n in seqs)
    note = f"In {result.objective.unit}, under the winner's other settings. An empty cell was not worth trying."
    table = f'<div class="scroll"><table><tr><th>seqs \\ tokens</th>{head}</tr>{rows}</table></div>'
    return _section("Sequences by batched tokens", note, table)


def _memory(result: Result, best: Trial, reference: Trial) -> str:
    if not result.deployment.gpus:
        return ""
    sides = {"baseline": memory_use(result, reference), "best": memory_use(result, best)}
    bars = "".join(
        _paragraph(name, "soft")
        + '<div class="bar">'
        + "".join(f'<div class="part{i}" style="flex: {gib:.3f}"></div>' for i, gib in enumerate(parts.values()))
        + "</div>"
        for name, parts in sides.items()
    )
    rows = "".join(
        f'<tr><td><span class="key part{index}"></span>{part}</td>'
        + "".join(
            f'<td class="number">{format(parts[part], ".2f") if parts.get(part) else "-"}</td>'
            for parts in sides.values()
        )
        + "</tr>"
        for index, part in enumerate(sides["best"])
    )
    head = '<tr><th>GiB</th><th class="number">baseline</th><th class="number">best</th></tr>'
    note = "On one GPU, under load. What vLLM's log does not name counts as other."
    return _section("Where the GPU memory goes", note, f"{bars}<table>{head}{rows}</table>")


def _failures(result: Result) -> str:
    by_cause: dict[str, list[Trial]] = defaultdict(list)
    for trial in result.history.trials:
        if trial.failure:
            by_cause[trial.failure.cause].append(trial)
    body = "".join(
        f"<p><b>{cause}</b>: trial {', '.join(str(trial.number) for trial in trials)}</p>"
        f"<pre>{escape(failure.evidence)}</pre>{_paragraph(result.advice(trials[0]))}"
        for cause, trials in by_cause.items()
        if (failure := trials[0].failure)
    )
    return _section("Failures", "", body or _paragraph("No trial failed."))


def _trials(result: Result, folder: Path) -> str:
    decimals = result.objective.decimals

    def row(trial: Trial) -> list[str]:
        of = result.figures(trial) if trial.score else None
        numbers = (
            (f"{of.score:,.{decimals}f}", f"{of.ttft_p95_ms:,.0f}", f"{of.tpot_p95_ms:,.1f}", f"{of.context:,}")
            if of
            else [""] * 4
        )
        command = shlex.join(["autotune", "export", str(folder), "--trial", str(trial.number)])
        return [str(trial.number), result.standing(trial), *numbers, describe_settings(trial.settings), command]

    head = ("trial", "status", result.objective.unit, "TTFT p95, ms", "TPOT p95, ms", "context", "changes", "export")
    note = "Click a heading to sort. Confirmed trials show the figures of their plain boots."
    return _section("Trials", note, _table(head, map(row, result.history.trials), (0, 2, 3, 4, 5), "trials"))


def _section(title: str, note: str, html: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{_paragraph(note, 'soft') if note else ''}{html}</section>"


def _paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(text)}</p>'


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[int] = (), name: str = "") -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        styles = (' class="number"' * (index in numbers) for index in range(len(cells)))
        return (
            "<tr>"
            + "".join(f"<{tag}{style}>{escape(cell)}</{tag}>" for style, cell in zip(styles, cells, strict=True))
            + "</tr>"
        )

    identity, body = f' id="{name}"' * bool(name), "".join(line(row, "td") for row in rows)
    return f'<div class="scroll"><table{identity}><thead>{line(head, "th")}</thead><tbody>{body}</tbody></table></div>'
