"""A study on disk: Optuna on SQLite, and the log of each boot. docs/architecture.md has the format."""

import contextlib
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock
import optuna
from sqlalchemy.exc import SQLAlchemyError

from autotune.errors import InputError, StudyError
from autotune.record import Record
from autotune.search.history import Boot, Trial
from autotune.search.problem import Problem
from autotune.search.sampler import direction, optuna_trial
from autotune.study.definition import Definition
from autotune.study.state import Progress, State, Status, Verdict, Yardstick

FORMAT = 1
DATABASE = "study.db"
_STUDY_NAME = "autotune"
_OWN_FILES = re.compile(r"study\.db(-\w+)?|driver\.lock|logs|\.?best(-trial-\d+)?\.(yaml|sh)(\.draft)?")
_SMALLEST_PAGE = 512
_LAST_TABLES = {"studies", "alembic_version"}
_LOG_SPACE = 256 * 2**20
_STORAGE_ERRORS = (OSError, sqlite3.Error, SQLAlchemyError, optuna.exceptions.StorageInternalError)


class Store:
    """Each write is one transaction, and a trial is written only once it has ended."""

    def __init__(self, study: optuna.Study, folder: Path | None) -> None:
        self.optuna, self.folder = study, folder
        self._log_bytes: int | None = None

    @classmethod
    def create(cls, folder: Path | None, state: State, fingerprint: str = "") -> "Store":
        """Without a folder the study is kept in memory."""
        with _writing(folder):
            storage = _url(folder, "rwc") if folder else None
            if folder:
                (folder / DATABASE).touch(0o600)
            study = optuna.create_study(
                storage=storage, study_name=_STUDY_NAME, direction=direction(state.problem), load_if_exists=True
            )
            store = cls(study, folder)
            store.put(definition=state.definition, problem=state.problem, progress=state.progress)
            # Last, so that a study that was killed while being created counts as none.
            study.set_user_attr("fingerprint", fingerprint)
            study.set_user_attr("format", FORMAT)
        return store

    @classmethod
    def find(cls, folder: Path, to_write: bool = False) -> "Store | None":
        with _reading(folder):
            if not (folder / DATABASE).is_file() or not (size := (folder / DATABASE).stat().st_size):
                return None
            if size % _SMALLEST_PAGE:
                raise ValueError("it is cut short")
            # A writer that was killed leaves a journal, which SQLite must roll back before anyone can read.
            mode = "rw" if to_write or (folder / f"{DATABASE}-journal").exists() else "ro"
            with contextlib.closing(sqlite3.connect(_uri(folder, mode), uri=True, timeout=60)) as database:
                tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
                if not tables >= _LAST_TABLES or not database.execute("SELECT * FROM studies").fetchone():
                    return None
            storage = optuna.storages.RDBStorage(_url(folder, mode), skip_table_creation=True)
            if _STUDY_NAME not in optuna.get_all_study_names(storage):
                return None
            study = optuna.load_study(study_name=_STUDY_NAME, storage=storage)
            version = study.user_attrs.get("format")
        if version and version > FORMAT:
            raise InputError(f"{folder} has study format {version}, and this autotune reads {FORMAT}. Upgrade it.")
        return cls(study, folder) if version else None

    @classmethod
    def open(cls, path: Path) -> "Store":
        """By its folder, or by its name under studies/."""
        for folder in (path.parent if path.name == DATABASE else path, "studies" / path):
            if store := cls.find(folder):
                return store
        raise InputError(
            f"{path} is not a study's folder: it has no {DATABASE}, or an empty one. "
            "Studies are under studies/ by default."
        )

    @property
    def fingerprint(self) -> str:
        return str(self.optuna.user_attrs["fingerprint"])

    def definition(self) -> Definition:
        with _reading(self.folder):
            return Definition.model_validate(self.optuna.user_attrs["definition"])

    def load(self) -> State:
        with _reading(self.folder):
            return self._load()

    def _load(self) -> State:
        # A writer may be at work. Whatever these attributes refer to is among the trials read after them.
        attrs = self.optuna.user_attrs
        state = State(
            Definition.model_validate(attrs["definition"]),
            Problem.model_validate(attrs["problem"]),
            Progress.model_validate(attrs["progress"]),
            Yardstick.model_validate(attrs.get("yardstick", {})),
            saved_at=(self.folder / DATABASE).stat().st_mtime if self.folder else 0,
        )
        for frozen in self.optuna.get_trials(deepcopy=False):
            if "trial" in frozen.user_attrs:
                state.history.add_trial(Trial.model_validate(frozen.user_attrs["trial"]))
        boots = [Boot.model_validate(value) for key, value in attrs.items() if key.startswith("boot_")]
        for boot in sorted(boots, key=lambda boot: boot.number):
            state.history.put_boot(boot)
        if (verdict := state.progress.verdict) and verdict.status is None:
            state.progress = state.progress.but(verdict=_with_status(verdict, state.progress))
        return state

    def put(self, **records: Record) -> None:
        with _writing(self.folder):
            for key, record in records.items():
                self.optuna.set_user_attr(key, _plain(record))

    def put_boot(self, boot: Boot) -> None:
        self.put(**{f"boot_{boot.number}": boot})

    def add_trial(self, problem: Problem, trial: Trial) -> None:
        with _writing(self.folder):
            self.optuna.add_trial(optuna_trial(problem, trial, {"trial": _plain(trial)}))

    def log_path(self, boot: int) -> Path | None:
        return log_path(self.folder, boot) if self.folder else None

    def put_log(self, boot: int, log: str) -> None:
        """Past a total size, only the end of each further log is kept."""
        if (path := self.log_path(boot)) is None:
            return
        with _writing(self.folder):
            path.parent.mkdir(0o700, exist_ok=True)
            if self._log_bytes is None:
                self._log_bytes = sum(file.stat().st_size for file in path.parent.iterdir())
            self._log_bytes += path.write_text(log if self._log_bytes < _LOG_SPACE else log[-16_384:], encoding="utf-8")


def log_path(folder: Path, boot: int) -> Path:
    return folder / "logs" / f"boot-{boot}.log"


@contextlib.contextmanager
def only_driver(folder: Path) -> Iterator[None]:
    """The lock goes with the process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _make_private(folder)
        lock = filelock.FileLock(folder / "driver.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"The study in {folder} is already running. Watch it with: autotune show {folder}") from None
    except OSError as error:
        raise InputError(f"--out {folder} cannot be written: {error.strerror}. Choose another folder.") from None
    with lock:
        yield


def belongs_to_study(path: Path) -> bool:
    """Whether it is a file that a study keeps in its folder, under this name or through a link."""
    real = Path(os.path.realpath(path))
    folder = real.parent.parent if real.parent.name == "logs" else real.parent
    own = _OWN_FILES.fullmatch(real.relative_to(folder).parts[0]) if real != folder else None
    return bool(own) and (folder / DATABASE).is_file()


def _make_private(folder: Path) -> None:
    """Prompts and logs are the owner's business. A folder that holds other things too is left as it is."""
    shared = any(not _OWN_FILES.fullmatch(path.name) and path.name != "report.html" for path in folder.iterdir())
    for path in [folder / DATABASE, folder / "logs", *[folder] * (not shared)]:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            path.chmod(path.stat().st_mode & 0o700)


@contextlib.contextmanager
def _reading(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except (*_STORAGE_ERRORS, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{folder}/{DATABASE} cannot be read as a study: {_first_line(error.__cause__ or error)}. "
            "Restore it from a copy, or start again with another --out."
        ) from None


@contextlib.contextmanager
def _writing(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except _STORAGE_ERRORS as error:
        raise StudyError(
            f"Cannot write to {folder}: {_first_line(error.__cause__ or error)}. If the disk is full, free some "
            "space; the study so far is whole."
        ) from error


def _with_status(verdict: Verdict, progress: Progress) -> Verdict:
    """For a verdict that was stored without one. Then, only a proved gain made the finalist the winner."""
    status: Status = "inconclusive"
    if verdict.winner is not None and verdict.winner == verdict.finalist:
        status = "proved"
    elif verdict.winner is not None and (verdict.gain.negligible if verdict.gain else verdict.ended == "exhausted"):
        status = "no_gain"
    return verdict.but(status=status, confirmed_from=progress.confirmed_from)


def _uri(folder: Path, mode: str) -> str:
    """So that a folder may have any name."""
    return f"file:{quote(str(folder.absolute() / DATABASE))}?mode={mode}"


def _url(folder: Path, mode: str) -> str:
    # SQLAlchemy undoes one level of quoting.
    return f"sqlite:///{_uri(folder, mode).replace('%', '%25')}&uri=true&timeout=60"


def _plain(record: Record) -> Any:
    return record.model_dump(mode="json", exclude_defaults=True)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
