"""A study's folder: which files are its own, who may read them, and who may run it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

from autotune.errors import InputError
from autotune.study.storage.database import DATABASE

_OWN_FILES = re.compile(r"study\.db(-\w+)*|driver\.lock|logs|(best|candidate)(-trial-\d+)?\.(yaml|sh)|\..*\.draft-.*")


def log_path(folder: Path, boot: int) -> Path:
    return folder / "logs" / f"boot-{boot}.log"


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be made, before vLLM is asked anything."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(
            f"--out {folder} cannot be written: {nearest} is no folder that you may write to. Choose another."
        )


@contextlib.contextmanager
def only_driver(folder: Path) -> Iterator[None]:
    """Lock the folder against a second run. The lock goes with the process, however that ends."""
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
    """Keep prompts and logs from other users. A folder that holds other things too keeps its mode."""
    shared = any(not _OWN_FILES.fullmatch(path.name) and path.name != "report.html" for path in folder.iterdir())
    for path in [folder / DATABASE, folder / "logs", *[folder] * (not shared)]:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            path.chmod(path.stat().st_mode & 0o700)
