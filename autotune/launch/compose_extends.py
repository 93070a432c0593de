"""Compose's merging: a service on top of another by `extends`, or a file on top of another."""

import os
from pathlib import Path
from typing import Any

from autotune.files import parse_yaml
from autotune.launch.reading import Reading

_MOST_DEPTH = 8
_REPLACED_LISTS = ("command", "entrypoint", "test")
_MAY_BE_LISTS = ("environment", "labels", "sysctls")

Service = dict[str, Any]


def with_bases(service: Service, document: dict[str, Any], line: int, reading: Reading) -> Service:
    path = reading.path.absolute()
    for _ in range(_MOST_DEPTH):
        if "extends" not in service:
            return service
        service = dict(service)
        named = link if isinstance(link := service.pop("extends"), dict) else {"service": link}
        if "file" in named:
            path = path.parent / named["file"]
            document = parse_yaml(reading.include(path), path)[0]
        if (base := document["services"].get(named["service"])) is None:
            reading.refuse(line, f"this service extends {named['service']}, which {path} does not have.")
        service = merged(_anchored(base, path.parent), service)
    reading.refuse(line, "the services extend each other without end. Break the circle.")


def _anchored(service: Service, folder: Path) -> Service:
    """The base service with its relative paths resolved against `folder`, where its own file is."""

    def anchored(item: Any, is_path: bool) -> Any:
        if isinstance(item, dict):
            return item | {key: anchored(item[key], key == "path") for key in ("source", "path") if key in item}
        return os.path.normpath(folder / item) if item.startswith(".") or (is_path and item[0] not in "/~$") else item

    listed = {key: service[key] for key in ("volumes", "env_file") if service.get(key)}
    lists = {key: items if isinstance(items, list) else [items] for key, items in listed.items()}
    return service | {key: [anchored(item, key == "env_file") for item in items] for key, items in lists.items()}


def merged(base: Any, own: Any, key: str = "") -> Any:
    """`own` on top of `base`, by compose's rules for what stands under `key`."""
    if key in _MAY_BE_LISTS:
        return _as_mapping(base) | _as_mapping(own)
    if isinstance(base, dict) and isinstance(own, dict):
        return base | {name: merged(base[name], value, name) if name in base else value for name, value in own.items()}
    if key == "volumes" and isinstance(base, list):
        return list({_target(volume): volume for volume in [*base, *own]}.values())
    if isinstance(base, list) and key not in _REPLACED_LISTS:
        return base + [item for item in (own if isinstance(own, list) else [own]) if item not in base]
    return own


def _as_mapping(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {name: given if equals else None for name, equals, given in (str(i).partition("=") for i in value)}
    return dict(value or {})


def _target(volume: Any) -> str:
    return str(volume["target"] if isinstance(volume, dict) else (volume.split(":") * 2)[1])
