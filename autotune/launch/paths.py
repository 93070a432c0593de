"""The files and folders that a launch names: made absolute on the host, and mounted in a container."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any

from autotune.launch.launch import Launch
from autotune.launch.variables import locates_install

# Each is matched against the name of a flag, of a key inside one, or of a variable.
_READ = re.compile(r"(?i)(model|tokenizer|template|path|file|certs|plugin|config|modules|weights)$")
_WRITTEN = re.compile(r"(?i)[-_](dir|directory|folder|home|root)$|^HF_\w+_CACHE$")
_NO_FILE = re.compile(r"(?i)(name|endpoints|^root-path)$")


def with_absolute_paths(launch: Launch, folders: Sequence[str]) -> Launch:
    """The launch with absolute paths, each in the first of `folders` that has it. A container's are left alone."""

    def absolute(name: str, text: str) -> str:
        if not (_READ.search(name) or _WRITTEN.search(name) or text.startswith(("./", "../"))) or text[:1] == "/":
            return text
        places = [os.path.abspath(os.path.join(folder, os.path.expanduser(text))) for folder in folders]
        return next(filter(os.path.exists, places), places[0] if _WRITTEN.search(name) else text)

    return launch if launch.container else _with_paths(launch, absolute)


def with_mounts(launch: Launch, named: Launch) -> Launch:
    """The launch with each host path in `named` mounted at the same place in its container."""
    if (container := launch.container) is None:
        return launch
    wanted: dict[str, bool] = {}

    def note(name: str, text: str) -> str:
        if text.strip("/") and text[0] == "/" and (os.path.exists(text) or _WRITTEN.search(name)):
            # The files of a snapshot in Hugging Face's cache are links to a folder beside it.
            path = os.path.normpath(re.sub(r"(/models--[^/]+)/snapshots/.*", r"\1", text))
            wanted[path] = wanted.get(path) or bool(_WRITTEN.search(name))
        return text

    _with_paths(named, note)
    for path, written in sorted(wanted.items()):
        targets = [mount.split(":") for mount in container.mounts if ":" in mount]
        holding = [parts for parts in targets if PurePosixPath(path).is_relative_to(parts[1])]
        if not holding or (written and all(parts[0] == parts[1] and parts[2:] == ["ro"] for parts in holding)):
            container = container.but(mounts=(*container.mounts, f"{path}:{path}{':ro' * (not written)}"))
    return launch.but(container=container)


def _with_paths(launch: Launch, change: Callable[[str, str], str]) -> Launch:
    """The launch with `change(name, text)` in the place of each text that may be a path."""

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: changed(str(key), item) for key, item in value.items()}
        if isinstance(value, list):
            return [changed(name, item) for item in value]
        if not isinstance(value, str) or _NO_FILE.search(name) or re.search(r"^[\d.]*\d$|^$|[\n\0{]|://", value):
            return value
        if name.endswith("modules") and "=" in value:
            adapter, _, path = value.partition("=")
            return f"{adapter}={changed(name, path)}"
        if name.endswith("PATH") and ":" in value:
            return ":".join(changed(name, part) for part in value.split(":"))
        return change(name, value)

    return launch.but(model=changed("model", launch.model), args=changed("", launch.args), env=changed("", launch.env))


def is_of_the_host(name: str) -> bool:
    """Whether the variable would break a container, which has libraries and programs of its own."""
    return name in ("PATH", "VIRTUAL_ENV") or (locates_install(name) and name != "PYTHONPATH")
