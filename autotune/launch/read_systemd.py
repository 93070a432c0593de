"""systemd units, and podman's Quadlet files, which are units too."""

import os
import re
import shlex
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path

from autotune.launch.read_command import read_command
from autotune.launch.reading import Reading, Scope, read_env_file

_QUADLET_OPTIONS = {
    "Volume": "--volume",
    "PublishPort": "--publish",
    "AddDevice": "--device",
    "ShmSize": "--shm-size",
    "Network": "--network",
    "ContainerName": "--name",
    "Entrypoint": "--entrypoint",
    "DropCapability": "--cap-drop",
    "AddCapability": "--cap-add",
    "Tmpfs": "--tmpfs",
    "PidsLimit": "--pids-limit",
    "DNS": "--dns",
}
_ABOUT_THE_UNIT = re.compile(
    r"\[.*|Description|Documentation|After|Before|Wants|Requires|WantedBy|Type|EnvironmentFile|"
)


def read_systemd(text: str, reading: Reading) -> None:
    env: dict[str, str] = {}
    from_files: dict[str, str] = {}
    directory = ""
    starts: list[tuple[int, list[str]]] = []
    quadlet: dict[str, list[str]] = {"options": [], "Image": [], "Exec": []}
    image_line, unread = 0, {}
    for line, key, value in _settings(text, reading):
        if key == "Environment":
            env |= {name: item for name, _, item in (word.partition("=") for word in _split(value, line, reading))}
        elif key == "EnvironmentFile" and (os.path.isfile(value.lstrip("-")) or not value.startswith("-")):
            from_files |= read_env_file(reading.path.absolute().parent / value.lstrip("-"), reading)
        elif key == "WorkingDirectory":
            directory = value.lstrip("-")
        elif key == "ExecStart":
            starts = [*starts, (line, _split(value.lstrip("-+!:"), line, reading))] if value else []
        elif key in ("Image", "Exec"):
            quadlet[key], image_line = _split(value, line, reading), image_line or line
        elif key in _QUADLET_OPTIONS or key == "PodmanArgs":
            quadlet["options"] += (
                [_QUADLET_OPTIONS[key], value] if key != "PodmanArgs" else _split(value, line, reading)
            )
        elif not _ABOUT_THE_UNIT.fullmatch(key):
            unread[key] = line
    env |= from_files
    if quadlet["Image"]:
        variables = [word for name, value in env.items() for word in ("--env", f"{name}={value}")]
        starts = [(image_line, ["podman", "run", *quadlet["options"], *variables, *quadlet["Image"], *quadlet["Exec"]])]
    for line, words in starts:
        expanded = [part for word in words for part in _expand(word, env, line, reading)]
        scope = Scope(line=line, env=env, directory=directory, not_carried=tuple(filter(str.isalnum, unread)))
        read_command(expanded, scope, reading)


def _settings(text: str, reading: Reading) -> Iterator[tuple[int, str, str]]:
    """The line, key and value of each setting, with continued lines joined. A comment may stand between those."""
    start, pending, path = 0, "", reading.path.absolute()
    filled = {"%": "%", "h": str(Path.home()), "Y": str(path.parent), "y": str(path)}
    if not path.stem.endswith("@"):  # A template's name is complete only with its instance.
        prefix, _, instance = path.stem.partition("@")
        filled |= {"N": path.stem, "n": f"{path.stem}.service", "p": prefix, "i": instance}
    filled |= reading.variables
    in_section = False
    for number, line in enumerate([*text.split("\n"), ""], 1):
        # systemd ignores what stands before the first section.
        if line.lstrip().startswith(("#", ";")) or not (in_section := in_section or line.lstrip().startswith("[")):
            continue
        reading.spend(number, 0.5 + len(line) / 10)
        start, pending = start or number, pending + line.strip()
        if pending.endswith("\\"):
            pending = pending[:-1] + " "
            continue
        key, _, value = pending.partition("=")
        yield (start, key.strip(), re.sub("%(.)", lambda match: filled.get(match[1], match[0]), value.strip()))
        start, pending = 0, ""


def _split(value: str, line: int, reading: Reading) -> list[str]:
    reading.spend(line, len(value) / 4)
    try:
        words = shlex.split(value)
    except ValueError as error:
        reading.refuse(line, f"this setting cannot be split into words: {error}.")
    return [
        re.sub(r"%[iInNpt]\b", lambda m: reading.unknown(line, f"{m[0]} is filled in by systemd"), word)
        for word in words
    ]


def _expand(word: str, env: dict[str, str], line: int, reading: Reading) -> list[str]:
    """Expand a word's variables as systemd does: `$NAME` alone is split into words, and `${NAME}` never is."""

    def value(name: str) -> str:
        text = given[name] if name in (given := ChainMap(env, reading.variables)) else reading.unset(line, name)
        reading.spend(line, 1 + len(text) / 10)
        return text

    if re.fullmatch(r"\$\w+", word):
        return _split(value(word[1:]), line, reading)
    return [re.sub(r"\$\$|\$\{(\w+)\}", lambda match: value(match[1]) if match[1] else "$", word)]
