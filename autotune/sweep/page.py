"""A folder of studies as one HTML page."""

from autotune.report.analysis import pareto_front
from autotune.report.charts import Chart, Dot
from autotune.report.page import render
from autotune.search.space import describe_settings
from autotune.sweep.overview import Overview, Row


def render_overview(overview: Overview) -> str:
    charts = (_speed_against_quality(group, rows) for group, rows in overview.groups.items())
    launches = [
        (row.entry.name, row.entry.model, describe_settings(row.result.changes(row.result.best)))
        for row in overview.rows
        if row.result and row.result.best
    ]
    return render(
        "sweep.html",
        title=f"the studies in {overview.folder.resolve().name}",
        overview=overview,
        charts=[chart for chart in charts if len(chart.dots) > 1],
        launches=[("study", "model", "changes to its launch"), *launches],
    )


def _speed_against_quality(group: str, rows: list[Row]) -> Chart:
    unit, sign, dots = "", 1, []
    for row in rows:
        if row.result and row.result.best and row.score and row.kl is not None and not row.unfit:
            result, best, name = row.result, row.result.best, row.entry.name
            unit, sign = result.objective.unit, -1 if result.objective.direction == "minimize" else 1
            label, role = f"{name}: {describe_settings(best.settings)}", "winner" * (row is rows[0])
            dots.append(
                Dot(row.kl, row.score, label, role, best.number in result.confirmed, result.lossy(best), name=name)
            )
    return Chart(
        title=f"Score against quality: {group}",
        note="Further left, a launch answers more like the first model.",
        x_name="KL divergence from the first model",
        y_name=unit,
        dots=dots,
        line=pareto_front(dots, lambda dot: (-dot.x, sign * dot.y)),
    )
