"""A study on disk: Optuna on SQLite, and the log of each boot. docs/architecture.md has the format."""

import contextlib
import sqlite3
from pathlib import Path

import optuna

from autotune.errors import InputError
from autotune.record import Record
from autotune.search.history import Boot
from autotune.search.problem import Problem
from autotune.study.setup.definition import Definition
from autotune.study.state import Calibration, Progress, State
from autotune.study.storage.database import (
    DATABASE,
    STUDY_NAME,
    as_attribute,
    reading,
    sqlite_uri,
    storage_url,
    writing,
)
from autotune.study.storage.folder import log_path
from autotune.study.storage.formats import FORMAT, current_attributes, migrate
from autotune.study.storage.optuna_trials import recorded
from autotune.writing import write_file

_SMALLEST_PAGE = 512
_LAST_TABLES = {"studies", "alembic_version"}
_LOG_SPACE = 256 * 2**20


class Store:
    """The reader and writer of a study's records. Each write is one transaction."""

    def __init__(self, study: optuna.Study, folder: Path | None) -> None:
        self.optuna, self.folder = study, folder
        self._log_bytes: int | None = None

    @classmethod
    def create(cls, folder: Path | None, state: State, fingerprint: str = "") -> "Store":
        """Create a study's store. Without a folder it is kept in memory."""
        with writing(folder):
            storage = storage_url(folder / DATABASE, "rwc") if folder else None
            if folder:
                (folder / DATABASE).touch(0o600)
            study = optuna.create_study(
                storage=storage, study_name=STUDY_NAME, direction=state.problem.objective.direction, load_if_exists=True
            )
            store = cls(study, folder)
            store.put(definition=state.definition, problem=state.problem, progress=state.progress)
            # Last, so that a study that was killed while being created counts as none.
            study.set_user_attr("fingerprint", fingerprint)
            study.set_user_attr("format", FORMAT)
        return store

    @classmethod
    def find(cls, folder: Path, to_write: bool = False) -> "Store | None":
        with reading(folder):
            if not (folder / DATABASE).is_file() or not (folder / DATABASE).stat().st_size:
                return None
            # A writer that was killed leaves a journal, which SQLite must roll back before anyone can read.
            mode = "rw" if to_write or (folder / f"{DATABASE}-journal").exists() else "ro"
            with contextlib.closing(
                sqlite3.connect(sqlite_uri(folder / DATABASE, mode), uri=True, timeout=60)
            ) as database:
                tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
                if (folder / DATABASE).stat().st_size % _SMALLEST_PAGE:
                    raise ValueError("it is cut short")
                if not tables >= _LAST_TABLES or not database.execute("SELECT * FROM studies").fetchone():
                    return None
            storage = optuna.storages.RDBStorage(storage_url(folder / DATABASE, mode), skip_table_creation=True)
            if STUDY_NAME not in optuna.get_all_study_names(storage):
                return None
            study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
            version = study.user_attrs.get("format")
        if version and version > FORMAT:
            raise InputError(f"{folder} has study format {version}, and this autotune reads {FORMAT}. Upgrade it.")
        if version and version < FORMAT and to_write:
            migrate(study, folder)
            storage.engine.dispose()
            return cls.find(folder, to_write)
        return cls(study, folder) if version else None

    @classmethod
    def open(cls, path: Path) -> "Store":
        """Open a study by its folder, or by its name under studies/."""
        for folder in (path.parent if path.name == DATABASE else path, "studies" / path):
            if store := cls.find(folder):
                return store
        raise InputError(
            f"{path} is not a study's folder: it has no {DATABASE}, or an empty one. "
            "Studies are under studies/ by default."
        )

    @property
    def fingerprint(self) -> str:
        with reading(self.folder):
            return str(self.optuna.user_attrs["fingerprint"])

    def definition(self) -> Definition:
        with reading(self.folder):
            return Definition.model_validate(self.optuna.user_attrs["definition"])

    def load(self) -> State:
        with reading(self.folder):
            return self._load()

    def _load(self) -> State:
        # A writer may be at work. Whatever these attributes refer to is among the trials read after them.
        attrs = current_attributes(self.optuna)
        state = State(
            Definition.model_validate(attrs["definition"]),
            Problem.model_validate(attrs["problem"]),
            Progress.model_validate(attrs["progress"]),
            Calibration.model_validate(attrs.get("calibration", {})),
        )
        for _, trial in recorded(self.optuna):
            state.history.add_trial(trial)
        boots = [Boot.model_validate(value) for key, value in attrs.items() if key.startswith("boot_")]
        for boot in sorted(boots, key=lambda boot: boot.number):
            state.history.put_boot(boot)
        return state

    def put(self, **records: Record) -> None:
        with writing(self.folder):
            for key, record in records.items():
                self.optuna.set_user_attr(key, as_attribute(record))

    def put_boot(self, boot: Boot) -> None:
        self.put(**{f"boot_{boot.number}": boot})

    def log_path(self, boot: int) -> Path | None:
        return log_path(self.folder, boot) if self.folder else None

    def follow_log(self, boot: int, lines: str) -> None:
        """Add to the log of a running boot, so that it can be followed. `put_log` reports a full disk."""
        if path := self.log_path(boot):
            with contextlib.suppress(OSError):
                path.parent.mkdir(0o700, exist_ok=True)
                path.touch(0o600)
                with path.open("a", encoding="utf-8") as file:
                    file.write(lines)

    def put_log(self, boot: int, log: str) -> None:
        """Store a boot's whole log. Past a total size, only the end of each further log is kept."""
        if (path := self.log_path(boot)) is None:
            return
        with writing(self.folder):
            path.parent.mkdir(0o700, exist_ok=True)
            if self._log_bytes is None:
                self._log_bytes = sum(file.stat().st_size for file in path.parent.iterdir() if file != path)
            kept = log if self._log_bytes < _LOG_SPACE else log[-16_384:]
            followed = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
            if followed and kept.startswith(followed):
                self.follow_log(boot, kept.removeprefix(followed))  # `tail -f` would lose a file that is replaced.
            elif kept or not followed:
                write_file(path, kept, 0o600)
            self._log_bytes += len(kept)
