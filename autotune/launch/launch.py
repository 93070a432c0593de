"""How vLLM is started."""

from pathlib import PurePosixPath
from typing import Any

from pydantic import Field

from autotune.errors import InputError
from autotune.record import Record

Args = dict[str, Any]
"""Flags by long kebab-case name. `--no-x` is `x: False`, and JSON flags are dictionaries."""
APPTAINER = ("apptainer", "singularity")


class Container(Record):
    image: str
    runtime: str = ""
    """The container runtime, `docker` or `podman`. Empty if the user's file does not say."""
    mounts: tuple[str, ...] = ()
    options: tuple[tuple[str, ...], ...] = ()
    """Other options of `run` that trials keep, such as ("--shm-size", "4g")."""
    passed_env: tuple[str, ...] = ()
    """Variables that take their value from the host."""
    prelude: str = ""
    """Shell steps that the entry point runs before vLLM."""
    # The rest is for exports only: a trial has its own name, port and GPUs, and never restarts.
    name: str = ""
    ports: tuple[str, ...] = ()
    networks: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """A compose file's networks by their full names, each with its definition there."""
    restart: str = ""
    gpus: str = ""
    """The GPUs asked for: `all`, `count=N`, or a list of cards."""

    @property
    def on_host_network(self) -> bool:
        return ("--network", "host") in self.options

    def host_path(self, path: str) -> str | None:
        """Where a path inside the container is on the host, if it is in a mount."""
        mounts = [mount.split(":") for mount in self.mounts if mount.startswith("/") and ":" in mount]
        for source, target, *_ in sorted(mounts, key=lambda parts: -len(parts[1])):
            if PurePosixPath(path).is_relative_to(target):
                return str(source / PurePosixPath(path).relative_to(target))
        return None


def counted_gpus(gpus: str) -> int | None:
    """The N of a container's `count=N`, which leaves the choice of GPUs to the runtime. None for any other form."""
    if not gpus.startswith("count="):
        return None
    if not (count := gpus.removeprefix("count=")).isdecimal() or len(count) > 4:
        raise InputError(f"The launch asks for {count[:40]!r} GPUs. Give a whole number.")
    return int(count)


class Launch(Record):
    model: str = ""
    args: Args = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)
    command: tuple[str, ...] = ()
    """What stands before `serve`. Empty means `vllm`, or a container's own entry point."""
    directory: str = ""
    activate: str = ""
    """The script of the virtual environment that the launch runs in."""
    container: Container | None = None
    withheld: tuple[str, ...] = ()
    """Variables that the launch needs and whose values are secret."""
    unset: tuple[str, ...] = ()
    """Variables that the launch must not inherit."""
    not_carried: tuple[str, ...] = ()
    """The settings of the user's file that no export holds, apart from that file itself."""

    @property
    def image(self) -> str | None:
        """The container's image, or Apptainer's, which is part of the command."""
        if self.container:
            return self.container.image
        in_apptainer = any(PurePosixPath(word).name in APPTAINER for word in self.command)
        return (
            next((word for word in self.command if word.endswith(".sif") or "://" in word), None)
            if in_apptainer
            else None
        )
