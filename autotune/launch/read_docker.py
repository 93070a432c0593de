"""The options of `docker run` and `podman run`."""

import csv
import re
from dataclasses import replace
from typing import NamedTuple

from autotune.launch.launch import Container
from autotune.launch.reading import Reading, Scope, read_env_file

_SHORT = {
    "e": "env",
    "v": "volume",
    "p": "publish",
    "w": "workdir",
    "u": "user",
    "m": "memory",
    "l": "label",
    "h": "hostname",
}
_SHORT_SWITCHES = "ditPq"
_KEPT_SWITCHES = ("privileged", "init", "read-only", "oom-kill-disable", "no-hosts")
_DROPPED_SWITCHES = (
    "detach",
    "interactive",
    "tty",
    "rm",
    "replace",
    "publish-all",
    "quiet",
    "no-healthcheck",
    "sig-proxy",
    "rmi",
    "env-host",
)
# These tie a container to the user's own deployment.
_DROPPED = re.compile(
    r"label.*|health-.*|log-.*|pull|hostname|ip6?|mac-address|net(work)?-alias|expose|cidfile|pod|link|sdnotify|cgroups|attach|conmon-pidfile"
)


class Run(NamedTuple):
    inside: Scope
    entry: list[str] | None
    """The entry point, or None for the image's own."""
    command: list[str]


def read_run(words: list[str], runtime: str, scope: Scope, reading: Reading) -> Run:
    """Read the words after `run`."""
    options, rest = _split_options(words)
    if not rest:
        reading.refuse(scope.line, f"this `{runtime} run` names no image.")
    env: dict[str, str] = {}
    entry = None
    container = Container(image=rest[0], runtime=runtime)
    for name, value in options:
        if name == "env":
            variable, equals, given = value.partition("=")
            env[variable] = given if equals else scope.env.get(variable, reading.unset(scope.line, variable))
        elif name == "env-file":
            env = read_env_file(reading.known(scope.host_path(reading, value)), reading) | env
        elif name == "entrypoint":
            entry = re.findall(r'"([^"]*)"', value) if value.startswith("[") else [value] if value else []
        else:
            container = _with_option(container, name, value, scope, reading)
    dropped = dict.fromkeys([*scope.not_carried, *(f"--{name}" for name, _ in options if _DROPPED.fullmatch(name))])
    inside = replace(scope, env=env, directory="", activate="", container=container, name=container.name)
    return Run(replace(inside, not_carried=tuple(dropped)), entry, rest[1:])


def mount_text(source: str, rest: str, scope: Scope, reading: Reading) -> str:
    return f"{scope.host_path(reading, source) if source.startswith(('.', '~')) else source}:{rest}"


def _split_options(words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    options, rest = [], list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            if name in _DROPPED_SWITCHES or not name:
                continue
            takes_next = not equals and name not in _KEPT_SWITCHES
        elif letters := word[1:].lstrip(_SHORT_SWITCHES):
            name, value, takes_next = (
                _SHORT.get(letters[0], "label"),
                letters[1:].removeprefix("="),
                len(letters) == 1,
            )
        else:
            continue
        options.append((name, rest.pop(0) if takes_next and rest else value))
    return options, rest


def _with_option(container: Container, name: str, value: str, scope: Scope, reading: Reading) -> Container:
    if name == "gpus":
        value = value.strip("\"'")
        devices = re.search(r"device=((?:\d+|GPU-[\w-]+|all)(?:,(?:\d+|GPU-[\w-]+))*)", value)
        count = re.fullmatch(r"(?:count=)?(\d+)", value)
        return container.but(
            gpus=devices[1] if devices else f"count={count[1]}" if count else value if "\0" in value else "all"
        )
    if name == "device" and value.startswith("nvidia.com/gpu="):
        return container.but(gpus=",".join(filter(None, [container.gpus, value.partition("=")[2]])))
    if name == "volume":
        source, colon, rest = value.partition(":")
        return container.but(mounts=(*container.mounts, mount_text(source, rest, scope, reading) if colon else value))
    if name == "mount":
        fields = {
            key: item
            for key, _, item in (part.partition("=") for part in next(csv.reader([value.replace("\n", "")]), []))
        }
        source = fields.get("source") or fields.get("src", "")
        target = fields.get("target") or fields.get("dst") or fields.get("destination")
        if source and target:
            read_only = fields.get("readonly", fields.get("ro", "false")) not in ("false", "0")
            return _with_option(container, "volume", f"{source}:{target}{':ro' * read_only}", scope, reading)
    if name == "publish":
        return container.but(ports=(*container.ports, value))
    if name in ("name", "restart"):
        return container.but(**{name: value})
    if _DROPPED.fullmatch(name):
        return container
    option = (f"--{name}",) if name in _KEPT_SWITCHES else ("--network" if name == "net" else f"--{name}", value)
    return (
        container
        if name in _KEPT_SWITCHES and value == "false"
        else container.but(options=(*container.options, option))
    )
