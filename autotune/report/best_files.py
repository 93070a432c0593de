"""The export step: `best.yaml` and `best.sh`, and the same for a candidate. A file that was edited is left alone."""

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
    """Write the winner's files and the candidate's. Returns a notice for each file that had to be left alone."""
    if result.verdict is None:
        return []
    notices, launches = [], {"best": result.best, "candidate": result.candidate, "lossless": result.lossless_export()}
    for suffix, form in _FORMS.items():
        for stem, trial in launches.items():
            own = path = folder / f"{stem}{suffix}"
            try:
                if trial:
                    path, text = _place(own, trial), _with_checksum(export(result, trial, form))
                    if _is_unedited(path) and not (path.exists() and _text(path) == text):
                        write_file(path, text, 0o777 if form == "shell" else 0o666)
                elif stem != "best" and _is_unedited(own):
                    own.unlink(missing_ok=True)
            except OSError as error:
                raise StudyError(f"Cannot write {path}: {error.strerror}. Free some space, and resume.") from None
            if path != own:
                notices.append(f"You may have edited {own}, so it is left as it is. The new launch is in {path}.")
    return notices


def run_command(result: Result, trial: Trial, folder: Path, stem: str) -> str:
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
        return shlex.join(["bash", str(_place(folder / f"{stem}.sh", trial))])
    return shlex.join([*(launch.command or ["vllm"]), "serve", "--config", str(_place(folder / f"{stem}.yaml", trial))])


def _place(path: Path, trial: Trial) -> Path:
    """Where a trial's file is: at this path, or beside it if an edited file of another trial is there."""
    if _is_unedited(path) or re.search(rf"^# Trial {trial.number}:", _text(path), re.MULTILINE):
        return path
    return path.with_stem(f"{path.stem}-trial-{trial.number}")


def _is_unedited(path: Path) -> bool:
    if not path.exists():
        return True
    stated = _CHECKSUM.search(text := _text(path))
    return bool(stated and stated[1] == _digest(_CHECKSUM.sub("", text)))


def _with_checksum(text: str) -> str:
    line = f"# Checksum {_digest(text)}: autotune updates this file only while it is unedited.\n"
    return re.sub(r"\A(#.*\n)*", lambda header: header[0] + line, text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")
