"""The user's own launch file, as it is now, with the changes that a trial made to it."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from autotune.engine.spelling import adapt_launch, full_flag_name
from autotune.errors import InputError
from autotune.files import read_text
from autotune.launch.backups import backups_of
from autotune.launch.launch import Launch
from autotune.launch.rewrite import as_read, rewrite_source
from autotune.launch.secrets import with_secrets, withhold_secrets
from autotune.report.result import Result
from autotune.search.history import Trial

Values = dict[str, Any]
"""Flags as `--name`, and variables by their names. None stands for one that is absent."""


class _Read(NamedTuple):
    typed: Launch
    values: Values
    secrets: dict[str, str]


class SourceFile:
    def __init__(self, result: Result) -> None:
        self._result, self._definition = result, result.state.definition
        if not self._definition.source:
            raise InputError("--format source needs a study that was started with --from FILE. Use yaml or shell.")
        self.path = Path(self._definition.source)
        read_text(self.path)  # It refuses a file that is gone or is no text.
        self.present = self.path.read_bytes().decode()
        then = withhold_secrets(self._definition.source_launch or self._definition.launch)[0]
        self._then, self._then_in_study = self._values(then), self._values(self._definition.located(then))
        self.untuned = self.present
        """The present text without what an export of this study has written into it."""
        for _ in backups_of(self.path):
            self.untuned = self._undone(self.untuned)

    def tuned(self, trial: Trial) -> str:
        return self._applied(self.untuned, trial)

    def edits(self) -> list[str]:
        """The flags and variables that the user has changed since the study."""
        return _differing(self._then, self._read(self.untuned).values)

    def changes(self, trial: Trial) -> Values:
        """What the trial's launch has other than the file that was tuned, apart from the shell's own variables."""
        tuned, inherited = self._values(self._result.launch(trial)), self._result.inherited.settings
        return {name: tuned.get(name) for name in _differing(inherited | self._then_in_study, tuned)}

    def _undone(self, text: str) -> str:
        """The text with one export undone: the backup that gives this very text, or else the tuned values set back."""
        now, trials = self._read(text), self._result.history.trials
        held = [t for t in trials if all(now.values.get(name) == value for name, value in self.changes(t).items())]
        held.sort(key=lambda trial: -len(self.changes(trial)))
        for backup in reversed(backups_of(self.path)):
            for trial in held:
                with contextlib.suppress(InputError, UnicodeError):
                    if (before := backup.read_bytes().decode()) != text == self._applied(before, trial):
                        return before
        return self._rewritten(text, now, {name: self._then.get(name) for t in held[:1] for name in self.changes(t)})

    def _applied(self, text: str, trial: Trial) -> str:
        now, model = self._read(text), self._result.deployment.launch.model
        if Path(now.typed.model).name != Path(model).name:
            raise InputError(
                f"{self.path} now starts {now.typed.model}, and the study tuned {model}. Use another --format."
            )
        changes = {name: value for name, value in self.changes(trial).items() if now.values.get(name) != value}
        if both := [name for name in changes if now.values.get(name) != self._then.get(name)]:
            raise InputError(
                f"Since the study, {' and '.join(both)} changed in {self.path}, and the winner sets another value. "
                "Undo that edit, or use another --format."
            )
        # These are flags that this vLLM refuses, and other spellings of those that change.
        spelled = {f"--{flag}": full_flag_name(flag, self._result.deployment.install) for flag in now.typed.args}
        stale = [n for n, full in spelled.items() if n not in now.values and (not full or f"--{full}" in changes)]
        return self._rewritten(text, now, changes | dict.fromkeys(stale))

    def _rewritten(self, text: str, now: _Read, changes: Values) -> str:
        filled = json.loads(with_secrets([json.dumps(changes)], now.secrets)[0])
        args = {name[2:]: value for name, value in filled.items() if name.startswith("--")}
        env = {name: value for name, value in filled.items() if not name.startswith("--")}
        return rewrite_source(text, self._definition.read_source, args, env) if changes else text

    def _read(self, text: str) -> _Read:
        typed, secrets = withhold_secrets(self._definition.read_source(as_read(text)))
        return _Read(typed, self._values(typed), secrets)

    def _values(self, launch: Launch) -> Values:
        adapted = adapt_launch(launch, self._result.deployment.install, self._definition.accepted_flags)[0]
        return {f"--{name}": value for name, value in adapted.args.items()} | adapted.env


def _differing(one: Values, other: Values) -> list[str]:
    return [name for name in one | other if one.get(name) != other.get(name)]
