"""Writing files. Each one that autotune writes is replaced whole or not at all, keeps its mode, and may be a link."""

import contextlib
import glob
import os
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from autotune.errors import InputError


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666, like: Path | None = None) -> Iterator[Path]:
    """Replace a file atomically: yield an empty draft, which takes the file's place if the block raises nothing.

    A file that exists keeps its owner and its mode. A new one has `mode`, less the umask. A copy of the file `like`,
    which may hold secrets, has that file's mode if it is new, and is no more open than that if it is not.
    """
    path = Path(os.path.realpath(path))
    model = like.stat() if like else None
    before = path.stat() if path.exists() else model
    draft = _new_draft(path, 0o600 if before else mode)
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        if before:
            with contextlib.suppress(PermissionError):
                os.chown(draft, before.st_uid, before.st_gid)
            draft.chmod(stat.S_IMODE(before.st_mode) & (model or before).st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_file(path: Path, text: str, mode: int = 0o666, like: Path | None = None) -> None:
    """Write the text through `replacing`. A device or a pipe, such as /dev/stdout, is only written to."""
    is_stream = path.exists() and not path.is_file()
    with contextlib.nullcontext(path) if is_stream else replacing(path, mode, like) as target:
        target.write_bytes(text.encode(errors="replace"))


def write_output(path: Path, text: str, mode: int = 0o666, like: Path | None = None) -> None:
    """Write the file that `-o` names."""
    with _as_output(path):
        write_file(path, text, mode, like)


def check_output(path: Path, new: bool = False) -> None:
    """Refuse, before any costly work, an `-o` that cannot be written. A `new` one must not exist yet."""
    with _as_output(path):
        if new and path.is_file():
            raise InputError(f"-o {path} exists. Choose another name.")
        if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
            raise InputError(f"-o {path} is {'a folder' if path.is_dir() else 'read-only'}. Choose another name.")
        if path.is_file() or not path.exists():
            draft = _new_draft(Path(os.path.realpath(path)), 0o600)
            try:
                draft.write_bytes(b"\n")  # A full disk still takes an empty file.
            finally:
                draft.unlink()


def _new_draft(path: Path, mode: int) -> Path:
    """Create an empty draft beside the file. It is named by process id, so that a killed one's can be cleared away."""
    prefix = f".{path.name[:40]}.draft-"
    for left in path.parent.glob(f"{glob.escape(prefix)}*"):
        if (pid := left.name.removeprefix(prefix).partition("-")[0]).isdecimal() and not psutil.pid_exists(int(pid)):
            left.unlink(missing_ok=True)
    draft = path.with_name(f"{prefix}{os.getpid()}-{threading.get_native_id()}")
    draft.unlink(missing_ok=True)
    draft.touch(mode | stat.S_IWUSR, exist_ok=False)
    return draft


@contextlib.contextmanager
def _as_output(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"-o {path} cannot be written: {error.strerror}. Nothing was changed. Mend that, or choose another name."
        ) from None
