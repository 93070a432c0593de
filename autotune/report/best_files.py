"""`best.yaml` and `best.sh` in a study's folder. They are never removed, and never overwritten once edited."""

import hashlib
import re
import shlex
from pathlib import Path

from autotune.errors import StudyError
from autotune.report.export import export
from autotune.report.result import Result
from autotune.search.history import Trial
from autotune.writing import write_file

_FORMS = {".yaml": "yaml", ".sh": "shell"}
_CHECKSUM = re.compile(r"# Checksum (\w+): autotune updates this file only while it is unedited\.\n")


def write_best(result: Result, folder: Path) -> list[str]:
    """Returns a notice for each file that the user has edited."""
    if result.best is None or result.verdict is None:
        return []
    notices = []
    for suffix, form in _FORMS.items():
        own, path = folder / f"best{suffix}", _place(result, folder, suffix)
        try:
            text = _with_checksum(export(result, result.best, form))
            if _is_unedited(result, path) and not (path.exists() and _text(path) == text):
                write_file(path, text, 0o777 if form == "shell" else 0o666)
        except OSError as error:
            raise StudyError(f"Cannot write {path}: {error.strerror}. Free some space, and resume.") from None
        if path != own:
            notices.append(f"You have edited {own}, so it is left as it is. The new winner is in {path}.")
    return notices


def run_command(result: Result, trial: Trial, folder: Path) -> str:
    launch, several = result.exported(trial), result.replicas(trial) > 1
    if (
        several
        or launch.env
        or launch.unset
        or launch.withheld
        or launch.container
        or launch.directory
        or launch.activate
    ):
        return shlex.join(["bash", str(_place(result, folder, ".sh"))])
    return shlex.join([*(launch.command or ["vllm"]), "serve", "--config", str(_place(result, folder, ".yaml"))])


def _place(result: Result, folder: Path, suffix: str) -> Path:
    """An edited file keeps its name. If it was made from another trial, the winner goes beside it."""
    assert result.best
    path, number = folder / f"best{suffix}", result.best.number
    if _is_unedited(result, path):
        return path
    made_from = re.search(r"^# Trial (\d+):", _text(path), re.MULTILINE)
    # Without its header, the file is taken for the winner's unless there has been another.
    same = int(made_from[1]) == number if made_from else result.state.progress.earlier_winners == ()
    return path if same else folder / f"best-trial-{number}{suffix}"


def _is_unedited(result: Result, path: Path) -> bool:
    if not path.exists():
        return True
    if stated := _CHECKSUM.search(text := _text(path)):
        return stated[1] == _digest(_CHECKSUM.sub("", text))
    # Older releases wrote no checksum.
    earlier = (result.history.trials[number] for number in result.state.progress.earlier_winners)
    return any(_body(text) == _body(export(result, trial, _FORMS[path.suffix])) for trial in earlier)


def _with_checksum(text: str) -> str:
    line = f"# Checksum {_digest(text)}: autotune updates this file only while it is unedited.\n"
    return re.sub(r"\A(#.*\n)*", lambda header: header[0] + line, text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _body(text: str) -> str:
    return re.sub(r"\A(#.*\n)*", "", text)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")
