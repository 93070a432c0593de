"""The formats of a stored study. An older one is read as it is, and migrated before it is written to."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import optuna

from autotune.search.parameters import as_parameters, frozen_trial
from autotune.search.problem import Problem
from autotune.study.state import Progress, Status
from autotune.study.storage.database import DATABASE, STUDY_NAME, storage_url, writing
from autotune.study.storage.optuna_trials import NUMBER, recorded
from autotune.writing import replacing

FORMAT = 2


def current_attributes(study: optuna.Study) -> dict[str, Any]:
    """The study's user attributes as the present format has them."""
    renamed = {"yardstick": "calibration"}
    return {renamed.get(name, name): value for name, value in study.user_attrs.items()} | {"format": FORMAT}


def with_status(progress: Progress) -> Progress:
    """Format 1 may hold a verdict without a status. Then, only a proved gain made the finalist the winner."""
    if (verdict := progress.verdict) is None or verdict.status is not None:
        return progress
    status: Status = "inconclusive"
    if verdict.winner is not None and verdict.winner == verdict.finalist:
        status = "proved"
    elif verdict.winner is not None and (verdict.gain.negligible if verdict.gain else verdict.ended == "exhausted"):
        status = "no_gain"
    return progress.but(verdict=verdict.but(status=status, confirmed_from=progress.confirmed_from))


def migrate(old: optuna.Study, folder: Path) -> None:
    """Format 1 has text parameters and no durations. Optuna cannot change those, so a copy replaces the database."""
    with writing(folder), replacing(folder / DATABASE) as draft:
        attributes = current_attributes(old)
        problem = Problem.model_validate(attributes["problem"])
        storage = optuna.storages.RDBStorage(storage_url(draft, "rw"))
        new = optuna.create_study(storage=storage, study_name=STUDY_NAME, direction=old.direction)
        for name, value in attributes.items():
            new.set_user_attr(name, value)
        for stored, trial in recorded(old):
            frozen = frozen_trial(
                trial, as_parameters(problem, trial.settings), stored.user_attrs | {NUMBER: trial.number}
            )
            assert stored.datetime_complete
            frozen.datetime_complete = stored.datetime_complete
            frozen.datetime_start = stored.datetime_complete - timedelta(
                seconds=sum(m.seconds for m in trial.measurements)
            )
            new.add_trial(frozen)
        storage.engine.dispose()
