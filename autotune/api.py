"""The Python API. docs/api.md has an example."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import optuna

from autotune.comparison import setup, summary
from autotune.comparison.run import run_comparison
from autotune.comparison.verdict import judge
from autotune.errors import InputError
from autotune.files import suggestion
from autotune.launch.flags import render_flags
from autotune.report.best_files import write_best
from autotune.report.events import Audience, Narrator
from autotune.report.events import Event as Event
from autotune.report.export import FORMS, chosen_trial, export
from autotune.report.page import render_page
from autotune.report.result import Result
from autotune.report.safety_text import quality_json
from autotune.report.source_export import SourceFile
from autotune.report.tables import as_frame
from autotune.study import run
from autotune.study.setup.spec import StudySpec as StudySpec
from autotune.study.storage.database import STUDY_NAME, reading
from autotune.study.storage.optuna_trials import renumbered
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher
from autotune.sweep import run as sweeping
from autotune.sweep.matrix import cells_of
from autotune.sweep.overview import Overview
from autotune.sweep.page import render_overview
from autotune.sweep.record import is_folder_of_studies

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class BestLaunch:
    model: str
    args: dict[str, Any]
    """Every flag, by its long name."""
    env: dict[str, str]
    argv: list[str]
    """The words after `vllm serve`."""
    trial: int
    score: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of a comparison. Each field is the key of `compare --json` with the same name."""

    verdict: str
    ratio: float | None
    low: float | None
    high: float | None
    summary: str
    a: dict[str, Any]
    b: dict[str, Any]


class Figures(dict[str, Any]):
    """A part of `show --json`, whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Study:
    """A study as it was when it was opened. Get one from `run_study` or `open_study`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._store = Store.open(Path(folder))
        self._result = Result(self._store.load())

    @property
    def folder(self) -> Path:
        assert self._store.folder
        return self._store.folder

    @property
    def best(self) -> BestLaunch | None:
        """The launch that is exported. None until the study has a verdict, or if no launch can be exported."""
        result = self._result
        if result.verdict is None or result.best is None:
            return None
        launch, score = result.exported(result.best), result.figures(result.best).score
        argv = [launch.model, *render_flags(launch.args)]
        return BestLaunch(
            model=launch.model, args=launch.args, env=launch.env, argv=argv, trial=result.best.number, score=score
        )

    @property
    def verdict(self) -> str | None:
        """`proved`, `likely`, `no_gain` or `inconclusive`. None until there is one."""
        return self._result.verdict.status if self._result.verdict else None

    @property
    def gain(self) -> Figures | None:
        """The finalist against the baseline: its `ratio`, and the 95% interval from `low` to `high`."""
        verdict = self._result.verdict
        return Figures(verdict.gain.model_dump()) if verdict and verdict.gain else None

    @property
    def quality(self) -> Figures | None:
        """The winner's answers against the baseline's. None where they were not measured."""
        figures = quality_json(self._result.quality(self._result.best) if self._result.best else None)
        return Figures(figures) if figures else None

    def export(self, format: str = "yaml", trial: int | None = None) -> str:
        """The text that `autotune export` writes, for the winner or for this trial."""
        if (form := format.lower()) not in FORMS:
            raise InputError(f"There is no format {format!r}. Take one of {', '.join(FORMS)}.")
        chosen = chosen_trial(self._result, trial)
        if form != "source":
            return export(self._result, chosen, form)
        return SourceFile(self._result).untuned if trial == 0 else SourceFile(self._result).tuned(chosen)

    def report(self) -> str:
        """The HTML page that `autotune report` writes."""
        return render_page(self._result, self.folder)

    @property
    def trials(self) -> "pd.DataFrame":
        return as_frame(self._result)

    @functools.cached_property
    def optuna(self) -> optuna.Study:
        """A copy for reading, numbered as `trials` is. Its values are the search's, not the confirmation's."""
        with reading(self.folder):
            stored = self._store.optuna
            copy = optuna.create_study(study_name=STUDY_NAME, direction=stored.direction)
            for name, value in stored.user_attrs.items():
                copy.set_user_attr(name, value)
            copy.add_trials(renumbered(stored, self._result.problem))
            return copy


class Sweep:
    """A folder of studies as it was when it was opened. Get one from `run_sweep` or `open_sweep`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not is_folder_of_studies(self.folder):
            raise InputError(f"{folder} is no folder of studies. Name the --out of a sweep, or use open_study.")
        self._overview = Overview(self.folder)

    @property
    def summary(self) -> str:
        """What to run, for each objective and workload."""
        return str(self._overview.as_json()["summary"])

    @property
    def studies(self) -> list[Study]:
        """The studies, with the best of each objective and workload before its rivals."""
        return [Study(row.folder) for row in self._overview.rows if row.result]

    @property
    def table(self) -> "pd.DataFrame":
        return self._overview.as_frame()

    def report(self) -> str:
        return render_overview(self._overview)


def run_study(spec: StudySpec, on_progress: Callable[[Event], None] | None = None) -> Study:
    """Run the study to its end, or resume it. It prints nothing, and calls `on_progress` with each event."""
    store = run.run_study(spec, Narrator(Audience(on_progress)))
    assert store.folder
    write_best(Result(store.load()), store.folder)
    return Study(store.folder)


def open_study(folder: str | os.PathLike[str]) -> Study:
    return Study(folder)


def run_sweep(on_progress: Callable[[Event], None] | None = None, **options: Any) -> Sweep:
    """Run `autotune sweep`, with the fields of `StudySpec` as keywords. Those that form its matrix may be lists."""
    given = {name: value for name, value in options.items() if value is not None}
    return Sweep(sweeping.run_sweep(cells_of(given), Audience(on_progress)))


def open_sweep(folder: str | os.PathLike[str]) -> Sweep:
    return Sweep(folder)


def compare(a: str | os.PathLike[str], b: str | os.PathLike[str] | None = None, **options: Any) -> Comparison:
    """Run `autotune compare`, with its options as keywords. Prints nothing."""
    for name in options.keys() - {*setup.OPTIONS}:
        raise InputError(f"compare has no option {name!r}.{suggestion(name, setup.OPTIONS)}")
    given = {name: value for name, value in options.items() if value is not None}
    pair = run_comparison([os.fspath(side) for side in (a, b) if side is not None], given, lambda _: Watcher())
    shown = summary.as_json(pair, judge(pair))
    return Comparison(**{field.name: shown[field.name] for field in fields(Comparison)})
