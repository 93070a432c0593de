"""What a container runs, and where its paths are on the host."""

import shlex
from pathlib import PurePosixPath

from autotune.launch.launch import Container, Launch


def entry_words(launch: Launch, explicit: bool = False) -> list[str]:
    """The entry point up to `serve`. Unless `explicit`, it is empty where the image's own will do."""
    command = list(launch.command) or ["vllm"]
    if launch.container and launch.container.prelude:
        return ["bash", "-c", f'{launch.container.prelude}\nexec {shlex.join(command)} "$@"', "--"]
    return command if explicit or launch.command else []


def host_path(container: Container, path: str) -> str | None:
    """Where a path inside the container is on the host, if a folder is mounted there."""
    mounts = [mount.split(":") for mount in container.mounts if mount.startswith("/") and ":" in mount]
    for source, target, *_ in sorted(mounts, key=lambda parts: -len(parts[1])):
        if PurePosixPath(path).is_relative_to(target):
            return str(source / PurePosixPath(path).relative_to(target))
    return None
