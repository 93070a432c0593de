"""The Python API. docs/api.md has an example."""

import functools
import os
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
from autotune.report.result import Result
from autotune.report.tables import as_frame
from autotune.study import run
from autotune.study.setup.spec import StudySpec as StudySpec
from autotune.study.storage.database import STUDY_NAME, reading
from autotune.study.storage.optuna_trials import renumbered
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher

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


def run_study(spec: StudySpec) -> Study:
    """Run the study to its end, or resume it if its folder exists. Prints nothing."""
    store = run.run_study(spec, Watcher())
    assert store.folder
    write_best(Result(store.load()), store.folder)
    return Study(store.folder)


def open_study(folder: str | os.PathLike[str]) -> Study:
    return Study(folder)


def compare(a: str | os.PathLike[str], b: str | os.PathLike[str] | None = None, **options: Any) -> Comparison:
    """Run `autotune compare`, with its options as keywords. Prints nothing."""
    for name in options.keys() - {*setup.OPTIONS}:
        raise InputError(f"compare has no option {name!r}.{suggestion(name, setup.OPTIONS)}")
    given = {name: value for name, value in options.items() if value is not None}
    pair = run_comparison([os.fspath(side) for side in (a, b) if side is not None], given, lambda _: Watcher())
    shown = summary.as_json(pair, judge(pair))
    return Comparison(**{field.name: shown[field.name] for field in fields(Comparison)})
