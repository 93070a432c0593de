"""What a container runs, and where its paths are on the host."""

import re
import shlex
from pathlib import PurePosixPath

from autotune.launch.launch import Container, Launch


def entry_words(launch: Launch, explicit: bool = False) -> list[str]:
    """The entry point up to `serve`. Unless `explicit`, it is empty where the image's own will do."""
    command = list(launch.command) or ["vllm"]
    if launch.container and launch.container.prelude:
        return ["bash", "-c", f'{launch.container.prelude}\nexec {shlex.join(command)} "$@"', "--"]
    return command if explicit or launch.command else []


def overwrites_variable(container: Container, name: str) -> bool:
    """Whether the entry point exports a value of its own, and not one built on what the container was given."""
    spelled = re.escape(name)
    values = re.findall(rf"^[^#\n]*?\bexport\b[^\n;&]*\s{spelled}=(\S*)", container.prelude, re.MULTILINE)
    return any(not re.search(rf"\$\{{?{spelled}\b", value) for value in values)


def host_path(container: Container, path: str) -> str | None:
    """Where a path inside the container is on the host, if a folder is mounted there."""
    mounts = [mount.split(":") for mount in container.mounts if mount.startswith("/") and ":" in mount]
    for source, target, *_ in sorted(mounts, key=lambda parts: -len(parts[1])):
        if PurePosixPath(path).is_relative_to(target):
            return str(source / PurePosixPath(path).relative_to(target))
    return None
