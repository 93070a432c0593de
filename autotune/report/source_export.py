"""The user's own launch file, as it is now, with the changes that a trial made to it."""

import json
from pathlib import Path
from typing import Any

from autotune.engine.install import Install
from autotune.engine.spelling import adapt_launch, full_flag_name
from autotune.errors import InputError
from autotune.launch.launch import Launch
from autotune.launch.rewrite import rewrite_source
from autotune.launch.secrets import with_secrets, withhold_secrets
from autotune.study.state import State


def tuned_source(state: State, tuned: Launch) -> str:
    definition, install = state.definition, state.problem.deployment.install
    path, typed, secrets = _read_now(state)
    if Path(typed.model).name != Path(tuned.model).name:
        raise InputError(f"{path} now starts {typed.model}, and the study tuned {tuned.model}. Use another --format.")
    then, now = _as_read_then(state, typed), adapt_launch(typed, install)[0]
    args, env = _changes(path, then.args, now.args, tuned.args), _changes(path, then.env, now.env, tuned.env)
    args = {name: _filled(value, secrets) for name, value in args.items()}
    args |= dict.fromkeys(_stale(typed, now, args, install))
    return rewrite_source(path, definition.service, args, env, definition.variables)


def edits_since(state: State) -> list[str]:
    """The flags and variables that differ between the file as it is now and the file that was tuned."""
    typed = _read_now(state)[1]
    then, now = _as_read_then(state, typed), adapt_launch(typed, state.problem.deployment.install)[0]
    return [*(f"--{name}" for name in _differing(then.args, now.args)), *_differing(then.env, now.env)]


def _read_now(state: State) -> tuple[Path, Launch, dict[str, str]]:
    if not state.definition.source:
        raise InputError("--format source needs a study that was started with --from FILE. Use yaml or shell.")
    path = Path(state.definition.source)
    return path, *withhold_secrets(state.definition.read_source())


def _as_read_then(state: State, typed: Launch) -> Launch:
    definition = state.definition
    # Older releases did not store the file's own launch, apart from the flags that were given on top of it.
    unchanged = Path(definition.source).stat().st_mtime <= state.saved_at
    then = definition.source_launch or (typed if unchanged else definition.launch)
    return adapt_launch(withhold_secrets(then)[0], state.problem.deployment.install)[0]


def _changes(path: Path, then: dict[str, Any], now: dict[str, Any], tuned: dict[str, Any]) -> dict[str, Any]:
    changes = {name: tuned.get(name) for name in _differing(then, tuned) if now.get(name) != tuned.get(name)}
    if both := [name for name in changes if now.get(name) != then.get(name)]:
        raise InputError(
            f"Since the study, {' and '.join(both)} changed in {path}, and the winner sets another value. "
            "Undo that edit, or use another --format."
        )
    return changes


def _differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return [name for name in one | other if one.get(name) != other.get(name)]


def _stale(typed: Launch, adapted: Launch, changes: dict[str, Any], install: Install) -> list[str]:
    """Flags that this vLLM refuses, and other spellings of those that change."""
    return [
        name for name in typed.args if name not in adapted.args and full_flag_name(name, install) in (None, *changes)
    ]


def _filled(value: Any, secrets: dict[str, str]) -> Any:
    return json.loads(with_secrets([json.dumps({"": value})], secrets)[0])[""]
