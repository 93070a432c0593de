"""The charts of one study."""

import itertools
from statistics import fmean

from autotune.measure.measurement import Measurement, Probe
from autotune.report.analysis import pareto_front
from autotune.report.charts import Chart, Dot, Limit
from autotune.report.result import Result
from autotune.search.history import Trial
from autotune.search.space import describe_settings

_FRONT = "The line joins the trials that no other beats on both counts. Point at a dot to see its trial."


def study_charts(result: Result) -> list[Chart]:
    """The charts that have something to show."""
    measured = [trial for trial in result.history.trials if trial.score]
    charts = [_one_user_against_all(result), _context_against_speed(result, measured), _best_so_far(result, measured)]
    return [chart for chart in charts if chart.shows_something()]


def _dot(result: Result, trial: Trial, x: float, y: float) -> Dot:
    # A baseline that stays is not called the winner, since unconfirmed trials may lie above it.
    role = "baseline" if trial is result.reference else "winner" * (trial is result.best)
    confirmed = trial.number in result.confirmed
    label = f"Trial {trial.number}, {'not ' * (not confirmed)}confirmed: {describe_settings(trial.settings)}"
    return Dot(x, y, label, role, confirmed, result.lossy(trial), trial.miss > 0)


def _one_user_against_all(result: Result) -> Chart:
    """A dot for each trial, or for each load of a search for capacity.

    The speed for one user is taken at the statistic of the TPOT limit, if there is one.
    """
    slos = result.objective.slos
    statistic = next((slo.statistic for slo in slos if slo.metric == "tpot"), "p50")

    def dots(trial: Trial) -> list[Dot]:
        seen, found = result.measurements(trial)[0], []
        loads: list[Measurement | Probe] = list(seen.capacity.curve) if seen.capacity else [seen]
        for load in (load for load in loads if getattr(load.tpot_ms, statistic)):
            total = load.output_tokens_per_second * result.replicas(trial) / seen.servers
            dot = _dot(result, trial, 1000 / getattr(load.tpot_ms, statistic), total)
            is_scored, misses = load.tpot_ms == seen.tpot_ms, not load.kept if isinstance(load, Probe) else dot.misses
            found.append(dot._replace(role=dot.role * is_scored, confirmed=dot.confirmed and is_scored, misses=misses))
        return found

    served = (trial for trial in result.history.trials if trial.measurements and not trial.failure)
    tried = [dot for trial in served for dot in dots(trial)] * result.objective.scores_workload
    tokens = {"tpot": 1, "e2e": result.state.workload.mean_output}
    return Chart(
        title="One user against all",
        note=_FRONT,
        x_name=f"tok/s for one user, at the {statistic} of each token",
        y_name="total tok/s",
        dots=tried,
        line=pareto_front(tried, lambda dot: (dot.x, dot.y)),
        limits=[Limit(1000 * tokens[slo.metric] / slo.limit_ms, str(slo)) for slo in slos if slo.metric in tokens],
    )


def _context_against_speed(result: Result, measured: list[Trial]) -> Chart:
    dots = [_dot(result, t, t.context or 0, fmean(m.stream_speed for m in result.measurements(t))) for t in measured]
    return Chart(
        title="Context against speed",
        note=_FRONT,
        x_name="context, tokens",
        y_name="tok/s of each request",
        dots=dots,
        line=pareto_front(dots, lambda dot: (dot.x, dot.y)),
    )


def _best_so_far(result: Result, measured: list[Trial]) -> Chart:
    dots = [_dot(result, trial, trial.gpu_seconds / 60, trial.score or 0) for trial in measured]
    pick = min if result.objective.direction == "minimize" else max
    kept = [dot for dot in dots if not dot.misses]
    return Chart(
        title="Best so far",
        note="These are the scores as the search saw them, before any was confirmed.",
        x_name="GPU minutes",
        y_name=result.objective.unit,
        dots=dots,
        line=list(itertools.accumulate(kept, lambda leader, dot: dot._replace(y=pick(leader.y, dot.y)))),
    )
