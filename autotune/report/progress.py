"""How running studies stand: the phase, what each GPU is doing, and which trials lead."""

from typing import NamedTuple

from autotune.report.events import Audience
from autotune.report.verdict_text import score_text
from autotune.search.history import Step, Trial
from autotune.search.space import describe_settings
from autotune.study.view import StudyView
from autotune.units import counted, format_seconds

_LEADERS_SHOWN, _STUDIES_SHOWN = 3, 6
Row = tuple[str, str, str]


class Status(NamedTuple):
    headline: str
    spent: float
    boots: list[Row]
    """For each running boot, its GPUs, its step, and what it runs."""
    leaders: list[Row]
    """For each leading trial, its name, its score against the baseline, and its changes."""


def status_of(audience: Audience) -> Status | None:
    """The status at this moment. None before any study has begun."""
    if not (views := dict(audience.views)):
        return None
    boots = sorted(row for name, view in views.items() for row in _boots(name, view))
    trials = counted(sum(len(view.state.history.trials) for view in views.values()), "trial")
    if audience.sweep:
        phase, spent, budget = audience.sweep()
        leaders = [_leader(name, view, trial) for name, view in views.items() for trial in _ranked(view)[:1]]
    else:
        view = views[""]
        phase, spent, budget = _phase(view), view.clock.elapsed(), view.state.budget
        reference = view.state.history.reference
        shown = {trial.number: trial for trial in (*_ranked(view)[:_LEADERS_SHOWN], reference) if trial}
        leaders = [_leader("baseline" if t is reference else f"trial {n}", view, t) for n, t in shown.items()]
    headline = f"{phase}: {format_seconds(budget - spent)} left of {format_seconds(budget)}, {trials} so far"
    return Status(headline, spent, boots, leaders[:_STUDIES_SHOWN])


def _phase(view: StudyView) -> str:
    history = view.state.history
    if history.reference is None:
        return "Repairing your launch" if history.trials else "Measuring your launch"
    return "Searching" if view.state.progress.due == "search" else "Confirming"


def _boots(study: str, view: StudyView) -> list[Row]:
    rows = []
    for number, boot in list(view.running.items()):
        step = (boot.detail or "starting") if boot.step is Step.BOOTING else f"{boot.step} {boot.detail}".strip()
        step = f"boot {number}, {step} ({format_seconds(view.clock.elapsed() - boot.step_started)})"
        rows.append((str(boot.lease), step, study or describe_settings(boot.proposal.settings)))
    return rows


def _ranked(view: StudyView) -> list[Trial]:
    return view.state.problem.objective.ranked(list(view.state.history.trials))


def _leader(name: str, view: StudyView, trial: Trial) -> Row:
    objective, reference = view.state.problem.objective, view.state.history.reference
    score = score_text(objective, trial.score or 0)
    if reference and trial is not reference:
        ratio = objective.exact_ratio(trial, reference) or (trial.score or 0) / (reference.score or 1)
        score += f", {1 / ratio if objective.direction == 'minimize' and ratio else ratio:.2f}x"
    return name, score, describe_settings(trial.settings)
