"""The SQLite file of a study. Every access goes through `reading` or `writing`."""

import contextlib
import signal
import sqlite3
import threading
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
    """The URI that opens this file in this mode. The path is escaped, so a folder may have any name."""
    return f"file:{quote(str(path.absolute()))}?mode={mode}"


def storage_url(path: Path, mode: str) -> str:
    # SQLAlchemy undoes one level of quoting.
    return f"sqlite:///{sqlite_uri(path, mode).replace('%', '%25')}&uri=true&timeout=60"


def as_attribute(record: Record) -> Any:
    return record.model_dump(mode="json", exclude_defaults=True)


@contextlib.contextmanager
def reading(folder: Path | None) -> Iterator[None]:
    try:
        with _interrupts_deferred():
            yield
    except (*_ERRORS, RuntimeError, ValueError, LookupError, TypeError) as error:
        reason = _reason(error, "Restore it from a copy, or start again with another --out.")
        raise InputError(f"{folder}/{DATABASE} cannot be read as a study: {reason}") from None


@contextlib.contextmanager
def writing(folder: Path | None) -> Iterator[None]:
    try:
        with _interrupts_deferred():
            yield
    except _ERRORS as error:
        reason = _reason(error, "If the disk is full, free some space; the study so far is whole.")
        raise StudyError(f"Cannot write to {folder}: {reason}") from error


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Defer Ctrl-C and SIGTERM until the block has ended.

    A query that is cut off keeps SQLite's lock for as long as the exception lives, and stopping needs to write.
    """
    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in stops if callable(handler := signal.getsignal(number))}
    received: list[signal.Signals] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: received.append(signal.Signals(number)))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            handlers[received[0]](received[0], None)


def _reason(error: BaseException, advice: str) -> str:
    cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
    if "database is locked" in cause:
        return f"another program keeps {DATABASE} locked. Close it and try again; the study so far is whole."
    return f"{cause}. {advice}"
