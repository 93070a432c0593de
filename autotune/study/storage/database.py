"""The SQLite file of a study: its address, and its errors in the user's words."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna
from sqlalchemy.exc import SQLAlchemyError

from autotune.errors import InputError, StudyError
from autotune.record import Record

DATABASE = "study.db"
STUDY_NAME = "autotune"
_ERRORS = (OSError, sqlite3.Error, SQLAlchemyError, optuna.exceptions.StorageInternalError)


def sqlite_uri(path: Path, mode: str) -> str:
    """With a URI, a folder may have any name."""
    return f"file:{quote(str(path.absolute()))}?mode={mode}"


def storage_url(path: Path, mode: str) -> str:
    # SQLAlchemy undoes one level of quoting.
    return f"sqlite:///{sqlite_uri(path, mode).replace('%', '%25')}&uri=true&timeout=60"


def as_attribute(record: Record) -> Any:
    return record.model_dump(mode="json", exclude_defaults=True)


@contextlib.contextmanager
def reading(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except (*_ERRORS, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{folder}/{DATABASE} cannot be read as a study: {_first_line(error.__cause__ or error)}. "
            "Restore it from a copy, or start again with another --out."
        ) from None


@contextlib.contextmanager
def writing(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except _ERRORS as error:
        raise StudyError(
            f"Cannot write to {folder}: {_first_line(error.__cause__ or error)}. If the disk is full, free some "
            "space; the study so far is whole."
        ) from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
