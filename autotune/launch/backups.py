"""The copies that are kept beside a user's launch file before it is written over."""

import itertools
import os
from pathlib import Path

from autotune.writing import write_output


def backups_of(path: Path) -> list[Path]:
    """The file's backups, oldest first."""
    return list(itertools.takewhile(Path.is_file, (_backup(path, number) for number in itertools.count(1))))


def keep_backup(path: Path) -> Path:
    """Back up the file, unless an identical backup exists, and return the backup's path. None is ever overwritten."""
    text, backups = path.read_bytes(), backups_of(path)
    if (backup := next((kept for kept in backups if kept.read_bytes() == text), None)) is None:
        write_output(backup := _backup(path, len(backups) + 1), text.decode(), like=path)
    return backup


def _backup(path: Path, number: int) -> Path:
    return Path(f"{os.path.realpath(path)}.before-tuning" + f"-{number}" * (number > 1))
