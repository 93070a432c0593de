"""The launch of a server that is up, from its process or its container. Nothing is changed or signalled."""

import contextlib
import json
import os
import re
import shutil
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from autotune.engine.container import LABEL, container_of, run_runtime
from autotune.errors import InputError
from autotune.launch.launch import Launch
from autotune.launch.read import config_path, expand_config, new_reading
from autotune.launch.read_command import read_command, served_by
from autotune.launch.reading import Scope
from autotune.launch.variables import bears_on_vllm

_DEFAULT_SHM_BYTES = 64 * 2**20
"""A runtime's default size of shared memory. It is not the user's choice, and too little for many settings."""
_HOST_OPTIONS = {
    "CapAdd": "--cap-add",
    "CapDrop": "--cap-drop",
    "SecurityOpt": "--security-opt",
    "GroupAdd": "--group-add",
    "Dns": "--dns",
    "ExtraHosts": "--add-host",
    "Memory": "--memory",
    "CpusetCpus": "--cpuset-cpus",
    "Privileged": "--privileged",
    "ReadonlyRootfs": "--read-only",
}
_SET_BY_THE_RUNTIME = ("HOSTNAME", "HOME", "TERM", "container")


def read_running(which: str | None) -> tuple[Launch, list[str]]:
    """A running server's launch, and notices. `which` is a process id, a container, or None for the only server."""
    which = which or _only_server()
    if which.isdecimal() and len(which) < 10 and psutil.pid_exists(int(which)):
        if (held_by := container_of(int(which))) is None:
            return _of_process(psutil.Process(int(which)))
        which = held_by[1]
    for runtime in filter(shutil.which, ("docker", "podman")):
        if details := _inspect(runtime, "container", which):
            return _of_container(runtime, which, details)
    raise InputError(
        f"--running {which}: there is no such process or container. Leave it out to have the servers listed."
    )


def _only_server() -> str:
    pids = {process.pid: process for process in psutil.process_iter() if _command(process)}
    first = [pid for pid, process in pids.items() if not any(parent.pid in pids for parent in process.parents())]
    servers = list(dict.fromkeys((container_of(pid) or ("", str(pid)))[1] for pid in first))
    # Docker Desktop's containers are in a machine of their own, so their processes do not show.
    for runtime in () if servers else filter(shutil.which, ("docker", "podman")):
        listing = run_runtime([runtime, "ps", "--no-trunc", "--format", "{{.Names}} {{.Image}} {{.Command}}"]).stdout
        servers += [line.split()[0] for line in listing.splitlines() if "vllm" in line.partition(" ")[2].lower()]
    if not servers:
        raise InputError("--running found no vLLM server. Start yours, or name its container: --running NAME.")
    if len(servers) > 1:
        raise InputError(f"{len(servers)} servers are up. Choose one: {'; '.join(f'--running {s}' for s in servers)}.")
    return servers[0]


def _command(process: psutil.Process) -> list[str]:
    """The command by which the process serves, without the interpreter before a script. Empty if it is no server."""
    with contextlib.suppress(psutil.Error):
        words = process.cmdline()
        by_python = words and os.path.basename(words[0]).startswith("python")
        starts = [0, *(index for index in (1, 2) if by_python and index < len(words))] if words else []
        return next((words[start:] for start in starts if served_by(words[start:])), [])
    return []


def _server_under(process: psutil.Process) -> psutil.Process | None:
    return next(filter(_command, [process, *process.children(recursive=True)]), None)


def _of_process(given: psutil.Process) -> tuple[Launch, list[str]]:
    if (process := _server_under(given) or next(filter(_command, given.parents()), None)) is None:
        raise InputError(f"--running {given.pid}: this process is no vLLM server. Leave the number out to find one.")
    try:
        words, everything, directory = _command(process), process.environ(), process.cwd()
        # The kernel counts from its boot. psutil adds the time of that in whole seconds, which is too rough here.
        started = process.create_time() - psutil.boot_time() + time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    except psutil.Error:
        raise InputError(
            f"Process {process.pid} belongs to another user, or has ended. Run this as its owner."
        ) from None
    scope = Scope(line=1, env={name: v for name, v in everything.items() if bears_on_vllm(name)}, directory=directory)
    if image := everything.get("APPTAINER_CONTAINER"):
        binds = ["--bind", everything["APPTAINER_BIND"]] if everything.get("APPTAINER_BIND") else []
        words = ["apptainer", "exec", "--nv", *binds, image, *words]
    elif program := words[0] if "/" in words[0] else shutil.which(words[0], path=everything.get("PATH")):
        words[0] = os.path.join(directory, program)
        activate = Path(words[0]).with_name("activate")
        scope = replace(scope, activate=str(activate) * (activate.parents[1] / "pyvenv.cfg").is_file())
    others = sorted(name for name in everything.keys() - scope.env.keys() if name not in os.environ)
    left_out = [f"These variables of the process do not seem to bear on vLLM, and are left out: {', '.join(others)}."]
    return _read(words, scope, f"process {process.pid}", started, left_out * bool(others))


def _of_container(runtime: str, name: str, details: dict[str, Any]) -> tuple[Launch, list[str]]:
    config = details["Config"]
    if LABEL in (config.get("Labels") or {}):
        raise InputError(f"The container {name} is a trial of autotune's. `autotune export` gives a study's launches.")
    of_image = (_inspect(runtime, "image", details["Image"]).get("Config") or {}).get("Env") or []
    env = [
        entry
        for entry in config.get("Env") or []
        if entry not in of_image and entry.partition("=")[0] not in _SET_BY_THE_RUNTIME
    ]
    run = [
        runtime,
        "run",
        "--name",
        name,
        *_run_options(details),
        *(word for entry in env for word in ("--env", entry)),
    ]

    def read(command: list[str], notices: list[str]) -> tuple[Launch, list[str]]:
        words = [*run, "--entrypoint", command[0], config["Image"], *command[1:]]
        started = datetime.fromisoformat(details["State"].get("StartedAt") or "9999-01-01").timestamp()
        return _read(words, Scope(line=1), name, started, notices)

    try:
        return read([details["Path"], *details["Args"]], [])
    except InputError:
        with contextlib.suppress(psutil.Error):
            if (pid := details["State"].get("Pid")) and (server := _server_under(psutil.Process(pid))):
                unread = f"The entry point {details['Path']} was not read. What it does before vLLM starts is left out."
                return read(_command(server), [unread])
        raise


def _run_options(details: dict[str, Any]) -> list[str]:
    host, config, options = details["HostConfig"], details["Config"], []
    for key, flag in _HOST_OPTIONS.items():
        values = value if isinstance(value := host.get(key), list) else [value] * bool(value)
        options += [flag if value is True else f"{flag}={value}" for value in values]
    for mount in details.get("Mounts") or []:
        if mount["Type"] in ("bind", "volume"):
            source = mount["Name" if mount["Type"] == "volume" else "Source"]
            options.append(f"--volume={source}:{mount['Destination']}{'' if mount['RW'] else ':ro'}")
    for port, bindings in (host.get("PortBindings") or {}).items():
        for binding in bindings or []:
            address = f"[{ip}]" if ":" in (ip := binding.get("HostIp", "")) else ip
            options.append("--publish=" + f"{address}:{binding['HostPort']}:{port.removesuffix('/tcp')}".lstrip(":"))
    for request in host.get("DeviceRequests") or []:
        cards = ",".join(card.removeprefix("nvidia.com/gpu=") for card in request.get("DeviceIDs") or [])
        options.append(f"--gpus={f'device={cards}' if cards else request['Count'] if request['Count'] > 0 else 'all'}")
    # podman keeps its CDI devices only in the command that created the container.
    options += [
        f"--device={card}"
        for card in re.findall(r"nvidia\.com/gpu=[\w-]+", " ".join(config.get("CreateCommand") or []))
    ]
    options += ["--runtime=nvidia"] * (host.get("Runtime") == "nvidia")
    if host.get("IpcMode") == "host":
        options.append("--ipc=host")
    elif host.get("ShmSize", 0) > _DEFAULT_SHM_BYTES:
        options.append(f"--shm-size={host['ShmSize']}")
    if (network := host.get("NetworkMode")) not in (None, "default", "bridge", "slirp4netns", "pasta"):
        options.append(f"--network={network}")
    if config.get("WorkingDir") not in (None, "", "/"):
        options.append(f"--workdir={config['WorkingDir']}")
    return options + [f"--user={config.get('User')}"] * bool(config.get("User"))


def _inspect(runtime: str, kind: str, name: str) -> dict[str, Any]:
    answer = run_runtime([runtime, kind, "inspect", "--", name])
    return {} if answer.returncode else dict(json.loads(answer.stdout)[0])


def _read(words: list[str], scope: Scope, name: str, started: float, notices: list[str]) -> tuple[Launch, list[str]]:
    """The launch in a server's command, and notices. `started` is the server's start, in seconds since the epoch."""
    reading = new_reading(Path(name))
    read_command(words, scope, reading)
    if not reading.found:
        raise InputError(f"{name} does not run `vllm serve`. Leave the name out to have the servers listed.")
    launch = expand_config(typed := reading.found[0].launch, Path.cwd(), notices)
    if (config := config_path(typed, Path.cwd())) and os.stat(config).st_ctime > started:
        notices.append(
            f"{config} has been changed since the server started. These are its present values, which may differ "
            "from those that the server runs with."
        )
    return launch, [*reading.notices, *notices]
