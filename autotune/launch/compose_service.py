"""One service of a compose file."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.launch.compose_extends import Service, with_bases
from autotune.launch.launch import Container
from autotune.launch.read_command import read_container
from autotune.launch.read_docker import mount_text
from autotune.launch.reading import Reading, Scope, line_of, read_env_file

COMPOSE_OPTIONS: dict[str, tuple[str, type]] = {
    "ipc": ("--ipc", str),
    "shm_size": ("--shm-size", str),
    "runtime": ("--runtime", str),
    "network_mode": ("--network", str),
    "user": ("--user", str),
    "userns_mode": ("--userns", str),
    "working_dir": ("--workdir", str),
    "cpuset": ("--cpuset-cpus", str),
    "mem_limit": ("--memory", str),
    "privileged": ("--privileged", bool),
    "init": ("--init", bool),
    "devices": ("--device", list),
    "cap_add": ("--cap-add", list),
    "group_add": ("--group-add", list),
    "security_opt": ("--security-opt", list),
    "extra_hosts": ("--add-host", list),
    "tmpfs": ("--tmpfs", list),
    "read_only": ("--read-only", bool),
    "cap_drop": ("--cap-drop", list),
    "cpus": ("--cpus", str),
    "cpu_shares": ("--cpu-shares", str),
    "pids_limit": ("--pids-limit", str),
    "memswap_limit": ("--memory-swap", str),
    "mem_reservation": ("--memory-reservation", str),
    "dns": ("--dns", list),
    "dns_search": ("--dns-search", list),
    "dns_opt": ("--dns-option", list),
    "sysctls": ("--sysctl", list),
    "pid": ("--pid", str),
    "platform": ("--platform", str),
}
"""Keys of a service, with the option of `run` that means the same."""
_LIMITS = {"cpus": "cpus", "memory": "mem_limit", "pids": "pids_limit"}
"""The keys under `deploy.resources.limits`, each with the key of a service that means the same."""
_ALSO_READ = "image container_name restart ports volumes environment env_file entrypoint command gpus ulimits networks"

_VARIABLE = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{(\w+)(?:(:?[-?+])((?:[^{}]|\{[^{}]*\})*))?\}")


def read_service(
    name: str, raw: Service, document: dict[str, Any], text: str, variables: dict[str, str], reading: Reading
) -> None:
    scope = Scope(line=line_of(text, "services:", f"{name}:"), name=str(name))
    service = interpolate(with_bases(raw, document, scope.line, reading), variables, text, reading)
    container = _container(service, document, scope, reading)
    env = _environment(service, variables, scope, reading)
    scope = replace(scope, env=env, container=container, not_carried=tuple(_not_carried(service)))
    entry, command = (_words(service.get(key), scope, reading) for key in ("entrypoint", "command"))
    servers = len(reading.found)
    read_container(entry, command or [], scope, reading)
    if len(reading.found) > servers and not container.image:
        reading.refuse(scope.line, f"the service {name} has no `image:`. Build it, and name the image there.")


def scalar_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def interpolate(value: Any, variables: dict[str, str], text: str, reading: Reading) -> Any:
    def replacement(match: re.Match[str]) -> str:
        if match[0] == "$$":
            return "$"
        name, sign = match[1] or match[2], match[3] or ""
        is_set = name in variables and (":" not in sign or bool(variables[name]))
        if ("-" in sign and not is_set) or ("+" in sign and is_set):
            return _VARIABLE.sub(replacement, match[4])
        reading.spend(1, 1 + (len(variables[name]) / 100 if is_set else len(text) / 500))
        if "+" in sign or is_set:
            return "" if "+" in sign else variables[name]
        return reading.unset(line_of(text, match[0]), name, demanded="?" in sign)

    if isinstance(value, dict):
        return {key: interpolate(item, variables, text, reading) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, variables, text, reading) for item in value]
    return _VARIABLE.sub(replacement, value) if isinstance(value, str) else value


def _words(value: Any, scope: Scope, reading: Reading) -> list[str] | None:
    if value is None:
        return None
    if isinstance(value, list):
        if any(isinstance(item, dict | list) for item in value):
            reading.refuse(scope.line, "an item of the command is read as YAML, not text. Put JSON in single quotes.")
        return [scalar_text(item) for item in value]
    reading.spend(scope.line, len(str(value)) / 4)
    try:
        return shlex.split(str(value).replace("\\\n", " "))
    except ValueError as error:
        reading.refuse(scope.line, f"the command of this service cannot be split into words: {error}.")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _environment(service: dict[str, Any], variables: dict[str, str], scope: Scope, reading: Reading) -> dict[str, str]:
    env: dict[str, str] = {}
    for entry in listed(service.get("env_file")):
        details = entry if isinstance(entry, dict) else {"path": entry}
        path = Path(scope.host_path(reading, reading.known(details["path"])))
        env |= read_env_file(path, reading) if details.get("required", True) or path.exists() else {}
    given = service.get("environment") or {}
    if isinstance(given, list):
        given = {name: value if equals else None for name, equals, value in (str(i).partition("=") for i in given)}
    for name, value in given.items():
        env[str(name)] = variables.get(name, reading.unset(scope.line, name)) if value is None else scalar_text(value)
    return env


def _container(service: dict[str, Any], document: dict[str, Any], scope: Scope, reading: Reading) -> Container:
    limits = _resources(service).get("limits") or {}
    service = {key: limits[limit] for limit, key in _LIMITS.items() if limit in limits} | service
    options: list[tuple[str, ...]] = []
    cards = [
        str(device).partition("=")[2] for device in listed(service.get("devices")) if "nvidia.com/gpu=" in str(device)
    ]
    for key, (flag, kind) in COMPOSE_OPTIONS.items():
        values = (
            [f"{k}{'=' if key == 'sysctls' else ':'}{v}" for k, v in service[key].items()]
            if isinstance(service.get(key), dict)
            else listed(service.get(key))
        )
        options += [
            (flag,) if kind is bool else (flag, str(v))
            for v in values
            if v not in (False, "false", "") and "nvidia.com/gpu=" not in str(v)
        ]
    for name, limit in (service.get("ulimits") or {}).items():
        options.append(
            ("--ulimit", f"{name}={limit['soft']}:{limit['hard']}" if isinstance(limit, dict) else f"{name}={limit}")
        )
    for volume in listed(service.get("volumes")):
        if isinstance(volume, dict) and volume.get("type") == "tmpfs":
            size = (volume.get("tmpfs") or {}).get("size")
            options.append(("--tmpfs", f"{volume['target']}{f':size={size}' if size else ''}"))
    return Container(
        image=str(service.get("image") or ""),
        mounts=[
            mount for volume in listed(service.get("volumes")) if (mount := _mount(volume, document, scope, reading))
        ],
        options=options,
        name=str(service.get("container_name") or ""),
        ports=[_port(port) for port in listed(service.get("ports"))],
        networks=_networks(service, document, reading),
        restart=str(service.get("restart") or ""),
        gpus=",".join(cards) or _gpus(service),
    )


def _mount(volume: Any, document: dict[str, Any], scope: Scope, reading: Reading) -> str:
    if isinstance(volume, dict):
        volume = (
            f"{volume['source']}:{volume['target']}{':ro' * bool(volume.get('read_only'))}"
            if "source" in volume
            else ""
        )
    source, colon, rest = str(volume).partition(":")
    if source in (document.get("volumes") or {}):
        source = _full_name(source, document["volumes"][source] or {}, document, reading)
    return mount_text(source, rest, scope, reading) if colon else source


def _full_name(key: str, details: dict[str, Any], document: dict[str, Any], reading: Reading) -> str:
    """The full name of a volume or network. Compose prefixes the project's name to those that it creates."""
    return str(details.get("name") or (key if details.get("external") else f"{project_name(document, reading)}_{key}"))


def project_name(document: dict[str, Any], reading: Reading) -> str:
    return str(document.get("name") or re.sub(r"[^a-z0-9_-]", "", reading.path.absolute().parent.name.lower()))


def _port(port: Any) -> str:
    if not isinstance(port, dict):
        return str(port)
    address = str(port.get("host_ip", "")).strip("[]")
    text = f"{f'[{address}]' if ':' in address else address}:{port.get('published', '')}:{port['target']}".lstrip(":")
    return text if port.get("protocol", "tcp") == "tcp" else f"{text}/{port['protocol']}"


def _networks(service: dict[str, Any], document: dict[str, Any], reading: Reading) -> dict[str, dict[str, Any]]:
    defined = document.get("networks") or {}
    used = service.get("networks") or ["default"] * ("default" in defined and "network_mode" not in service)
    details = {key: defined.get(key) or {} for key in used}
    return {
        _full_name(key, own, document, reading): {name: value for name, value in own.items() if name != "name"}
        for key, own in details.items()
    }


def _resources(service: dict[str, Any]) -> dict[str, Any]:
    return (service.get("deploy") or {}).get("resources") or {}


def _not_carried(service: dict[str, Any]) -> Iterator[str]:
    read = (*COMPOSE_OPTIONS, *_ALSO_READ.split(), "deploy")
    yield from (str(key) for key in service if key not in read and not str(key).startswith("x-"))
    yield from (f"deploy.{key}" for key in service.get("deploy") or {} if key != "resources")
    reserved = _resources(service).get("reservations") or {}
    yield from (f"deploy.resources.reservations.{key}" for key in reserved if key != "devices")
    if isinstance(networks := service.get("networks"), dict):
        yield from (f"networks.{name}.{key}" for name, details in networks.items() for key in details or {})


def _gpus(service: dict[str, Any]) -> str:
    reserved = _resources(service).get("reservations") or {}
    for device in [*listed(reserved.get("devices")), *listed(service.get("gpus"))]:
        if isinstance(device, dict) and device.get("device_ids"):
            return ",".join(str(name).removeprefix("nvidia.com/gpu=") for name in device["device_ids"])
        count = str(device.get("count", "all")) if isinstance(device, dict) else "all"
        return f"count={count}" if count.isdecimal() else "all"
    return ""
