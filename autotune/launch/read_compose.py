"""Compose projects: which files make one up, and which of their services start."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files import parse_yaml
from autotune.launch.compose_extends import Service, merged
from autotune.launch.compose_service import interpolate, listed, project_name, read_service
from autotune.launch.reading import Reading, Scope, laid_out, line_of, read_env_file

_DEFAULT_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_IDLE_OPTIONS = ("--ansi", "--progress", "--compatibility", "--parallel")
_UP_OPTIONS_WITH_VALUES = ("--pull", "-t", "--timeout", "--wait-timeout", "--exit-code-from", "--scale", "--attach")


def read_compose(document: dict[str, Any], text: str, reading: Reading) -> None:
    """Read a compose file. One with a default name gets its override file on top, as with `docker compose up`."""
    override = reading.path.with_suffix(f".override{reading.path.suffix}")
    if override.is_file() and reading.path.name in _DEFAULT_NAMES:
        document = merged(document, _document(override, reading))
    elif override.is_file():
        reading.notices.append(f"{override} was not read. To include it, give the output of `docker compose config`.")
    _read_project(document, text, _variables([], {}, reading), reading)


def read_compose_command(words: Sequence[str], scope: Scope, reading: Reading) -> None:
    """Read the project that `docker compose up` starts in a script or a unit. `words` follow `compose`."""
    if "up" not in words:
        return
    options, chosen = _command_options([reading.known(word) for word in words])
    if unread := options.keys() - {"-f", "--file", "--env-file", "--profile", "-p", "--project-name", *_IDLE_OPTIONS}:
        reading.refuse(scope.line, f"{min(unread)} of `compose` is not followed. Give the compose file itself.")
    folder = Path(reading.known(scope.host_path(reading, ".")))
    files = [folder / name for name in options.get("-f", []) + options.get("--file", [])]
    files = files or [folder / name for name in scope.env.get("COMPOSE_FILE", "").split(":") if name]
    if not files:
        files = [folder / name for name in _DEFAULT_NAMES if (folder / name).is_file()][:1]
        files += [path for own in files if (path := own.with_suffix(f".override{own.suffix}")).is_file()]
    if not files or not all(map(os.path.isfile, files)):
        return reading.notice(scope.line, f"the compose file that this runs is not in {folder}, and so was not read.")
    document = functools.reduce(merged, (_document(path, reading) for path in files))
    text, servers = reading.texts[-len(files)], len(reading.found)
    profiles = {*options.get("--profile", []), *scope.env.get("COMPOSE_PROFILES", "").split(",")}
    document["name"] = [document.get("name"), *options.get("-p", []), *options.get("--project-name", [])][-1]
    with reading.nested(scope.line, files[0]), laid_out(reading):
        variables = _variables([folder / name for name in options.get("--env-file", [])], scope.env, reading)
        _read_project(document, text, variables, reading, lambda name, own: _is_started(name, own, chosen, profiles))
    for index, found in enumerate(reading.found[servers:], servers):
        lacking = (*scope.not_carried, *found.launch.not_carried)
        reading.found[index] = replace(found, line=scope.line, launch=found.launch.but(not_carried=lacking))
    return None


def _command_options(words: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The options before `up`, and the services after it."""
    options: dict[str, list[str]] = {}
    before, after = words[: words.index("up")], words[words.index("up") :]
    while before:
        name, equals, value = before.pop(0).partition("=")
        takes_next = not equals and before and not before[0].startswith("-")
        options.setdefault(name, []).append(before.pop(0) if takes_next else value)
    pairs = itertools.pairwise(after)
    return options, [word for last, word in pairs if word[:1] != "-" and last not in _UP_OPTIONS_WITH_VALUES]


def _is_started(name: str, service: Service, chosen: list[str], profiles: set[str]) -> bool:
    own = service.get("profiles")
    return name in chosen if chosen else not own or bool({*own, "*"} & profiles)


def _document(path: Path, reading: Reading) -> dict[str, Any]:
    documents = parse_yaml(reading.include(path), path) or [{}]
    if not isinstance(documents[0], dict):
        raise InputError(f"{path} is no compose file. Check its indentation.")
    return documents[0]


def _variables(files: list[Path], env: dict[str, str], reading: Reading) -> dict[str, str]:
    """What `${NAME}` stands for in the file being read. The environment overrides `files`, by default `.env`."""
    variables = {"HOME": str(Path.home()), "PWD": str(reading.path.absolute().parent)}
    for path in files or filter(os.path.isfile, [reading.path.with_name(".env")]):
        variables |= read_env_file(path, reading)
    return variables | reading.variables | env


def _read_project(
    document: dict[str, Any],
    text: str,
    variables: dict[str, str],
    reading: Reading,
    is_started: Callable[[str, Service], bool] = lambda name, service: True,
) -> None:
    for entry in interpolate(listed(document.get("include")), variables, text, reading):
        line, folder = line_of(text, "include:"), reading.path.absolute().parent
        details = entry if isinstance(entry, dict) else {"path": entry}
        files, env_files = ([folder / reading.known(n) for n in listed(details.get(k))] for k in ("path", "env_file"))
        # Its relative paths and its `.env` are those of its own folder.
        place = folder / details.get("project_directory", files[0].parent) / files[0].name
        included = functools.reduce(merged, (_document(path, reading) for path in files))
        included["name"], own_text = project_name(document, reading), reading.texts[-len(files)]
        with reading.nested(line, place):
            _read_project(included, own_text, _variables(env_files, variables, reading), reading, is_started)
    for name, raw in (document.get("services") or {}).items():
        reading.spend(1, 20 + len(text) / 500)
        if not isinstance(raw, dict):
            reading.refuse(
                line_of(text, f"{name}:"),
                f"the service {name} is empty. If the file lost its indentation in copying, restore it.",
            )
        if is_started(str(name), raw):
            read_service(name, raw, document, text, variables, reading)
