"""`sweep.json`: what a sweep knows beyond the studies in its folder."""

from pathlib import Path

from pydantic import Field

from autotune.errors import InputError, StudyError
from autotune.record import Record
from autotune.study.storage.database import DATABASE
from autotune.writing import write_file

RECORD = "sweep.json"


class Entry(Record):
    """One cell of the sweep."""

    name: str
    group: str
    model: str
    error: str = ""
    """Why it could not run, or not go on."""
    ranked: tuple[int, int] | None = None
    """The trial that was confirmed against the other leaders, and the number of the first boot that counts for that."""


class SweepRecord(Record):
    format: int = 1
    entries: list[Entry] = Field(default_factory=list)
    spent: float = 0
    finished_with: float | None = None
    """The budget with which it has come to its end. None while it runs, or if it was stopped."""

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord":
        try:
            return cls.model_validate_json((folder / RECORD).read_bytes())
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError):
            raise InputError(f"{folder / RECORD} cannot be read. Delete it; the studies beside it are whole.") from None

    def write(self, folder: Path) -> None:
        try:
            write_file(folder / RECORD, self.model_dump_json(indent=1))
        except OSError as error:
            raise StudyError(f"Cannot write {folder / RECORD}: {error.strerror}. Free some space, and go on.") from None


def is_folder_of_studies(path: Path) -> bool:
    has_studies = (path / RECORD).exists() or any(path.glob(f"*/{DATABASE}"))
    return has_studies and not (path / DATABASE).exists()


def check_is_no_sweep(path: Path, instead: str) -> None:
    """Refuse a sweep's folder where one study is needed."""
    if (path / RECORD).exists():
        raise InputError(f"{path} holds a sweep. {instead}, or name one of its studies, which `autotune show` lists.")
