"""The chart of speed for one user against total throughput."""

import shlex
from pathlib import Path

from autotune.measure.measurement import Measurement, Probe
from autotune.report.analysis import pareto_front
from autotune.report.charts import Dot, Limit, scatter
from autotune.report.result import Result
from autotune.search.history import Trial
from autotune.search.space import describe_settings

TRADEOFF_NOTE = (
    "The line is the frontier of what was tried, and a hollow dot misses a limit. "
    "Point at a dot for its trial, which you can export. Only those marked so are confirmed."
)


def tradeoff_chart(result: Result, roles: dict[int, str], folder: Path) -> str:
    """The trade-off chart as SVG, with a dot for each trial, or for each load of a search for capacity.

    The speed for one user is taken at the statistic of the TPOT limit, if there is one.
    """
    slos = result.objective.slos
    statistic = next((slo.statistic for slo in slos if slo.metric == "tpot"), "p50")

    def dots(trial: Trial) -> list[Dot]:
        seen = result.measurements(trial)[0]
        standing = "confirmed" if trial.number in result.confirmed else "not confirmed"
        command = shlex.join(["autotune", "export", str(folder), "--trial", str(trial.number)])
        label = f"Trial {trial.number}, {standing}: {describe_settings(trial.settings)}\n{command}"
        loads: list[Measurement | Probe] = list(seen.capacity.curve) if seen.capacity else [seen]
        return [
            Dot(
                1000 / getattr(load.tpot_ms, statistic),
                load.output_tokens_per_second * result.replicas(trial) / seen.servers,
                label,
                role=roles.get(trial.number, "") * (load.tpot_ms == seen.tpot_ms),
                misses=not load.kept if isinstance(load, Probe) else trial.miss > 0,
            )
            for load in loads
            if getattr(load.tpot_ms, statistic)
        ]

    tried = [dot for trial in result.history.trials if trial.measurements and not trial.failure for dot in dots(trial)]
    if not tried:
        return ""
    tokens = {"tpot": 1, "e2e": result.state.workload.mean_output}
    limits = [Limit(1000 * tokens[slo.metric] / slo.limit_ms, str(slo)) for slo in slos if slo.metric in tokens]
    front = pareto_front(tried, lambda dot: (dot.x, dot.y))
    return scatter(tried, front, f"tok/s for one user, at the {statistic} of each token", "total tok/s", limits)
