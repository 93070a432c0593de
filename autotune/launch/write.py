"""Writing a launch as vLLM's YAML, a shell script, a `docker run` or a compose file.

A secret is never written: its variable is taken from the environment of whoever runs the result.
"""

import ipaddress
import re
import shlex
from collections.abc import Sequence
from typing import Any

import yaml

from autotune.launch.compose_service import COMPOSE_OPTIONS
from autotune.launch.container_command import entry_words
from autotune.launch.flags import render_flag, render_flags
from autotune.launch.launch import Container, Launch, counted_gpus
from autotune.launch.paths import is_of_the_host, with_mounts
from autotune.launch.variables import DEVICE_VARIABLES

DEFAULT_IMAGE = "vllm/vllm-openai:latest"
_SHEBANG = "#!/usr/bin/env bash\n"
_DEMAND = "set it to the value that your own launch uses"
# vLLM reads YAML 1.1, in which `on`, `no` and `1:30` are not text. Only what is surely text goes unquoted.
_PLAIN = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)[A-Za-z/][\w./-]*")


def as_yaml(launch: Launch, header: Sequence[str] = ()) -> str:
    # vLLM drops a key that is false, so the flag's `no-` form is written instead.
    args = {f"no-{name}" if value is False else name: value is False or value for name, value in launch.args.items()}
    return _comments(header) + _dump({"model": launch.model, **args})


def as_shell(launch: Launch, header: Sequence[str] = ()) -> str:
    return as_docker(launch, header) if launch.container else _SHEBANG + _comments(header) + _on_host(launch)


def as_script_of_several(launches: Sequence[Launch], header: Sequence[str]) -> str:
    """A script that runs several servers. It ends when one of them does, and stops the others."""
    bodies = (_with_runtime(launch) if launch.container else _on_host(launch) for launch in launches)
    started = "".join(f"(\n{body}) &\n" for body in bodies)
    return f"{_SHEBANG}{_comments(header)}trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT\n{started}wait -n\n"


def _on_host(launch: Launch) -> str:
    lines = [f"cd {shlex.quote(launch.directory)} || exit"] if launch.directory else []
    lines += [f"source {shlex.quote(launch.activate)}"] if launch.activate else []
    lines += [shlex.join(["unset", *launch.unset])] if launch.unset else []
    lines += [f"export {name}={shlex.quote(value)}" for name, value in launch.env.items()]
    command = [["exec", *(launch.command or ["vllm"]), "serve", launch.model], *_flag_lines(launch)]
    return _commands(launch, lines, command)


def as_docker(launch: Launch, header: Sequence[str] = ()) -> str:
    return _SHEBANG + _comments(header) + _with_runtime(in_container(launch))


def _with_runtime(launch: Launch) -> str:
    container = launch.container
    assert container
    runtime = container.runtime or "docker"
    options: list[Sequence[str]] = [
        *([("--name", container.name)] if container.name else []),
        ("--restart", container.restart) if container.restart else ("--rm",),
        *_gpu_options(runtime, container.gpus),
        *container.options,
        *(("--network", name) for name in container.networks),
        *(("--publish", port) for port in container.ports),
        *(("--volume", mount) for mount in container.mounts),
        *(("--env", f"{name}={value}") for name, value in launch.env.items()),
        *(("--env", name) for name in dict.fromkeys([*container.passed_env, *launch.withheld])),
    ]
    image = [container.image, launch.model]
    if entry := entry_words(launch):
        options.append(("--entrypoint", entry[0]))
        image[1:1] = [*entry[1:], "serve"]
    return _commands(launch, [], [["exec", runtime, "run"], *options, image, *_flag_lines(launch)])


def as_compose(launch: Launch, header: Sequence[str] = (), replicas: Sequence[Launch] = ()) -> str:
    """The launch as a compose file. With `replicas`, each of those is a service in the launch's place."""
    launch = in_container(launch)
    container = launch.container
    assert container
    named = [mount.split(":")[0] for mount in container.mounts if re.match(r"[\w-]+:(?![\\])", mount)]
    document = {
        "services": {f"vllm-{n}": _service(each) for n, each in enumerate(replicas)} or {"vllm": _service(launch)}
    }
    volumes = {"volumes": {name: {"name": name} for name in named}} if named else {}
    networks = {name: {"name": name} | details for name, details in container.networks.items()}
    text = _dump(document | volumes | ({"networks": networks} if networks else {}), escape_dollars=True)
    for name in launch.withheld:
        text = text.replace(f'{name}: "$${{{name}}}"', f'{name}: "${{{name}:?{_DEMAND}}}"')
        text = text.replace(f"$${{{name}}}", f"${{{name}}}") if name.startswith("SECRET_") else text
    return _comments(header) + text


def _service(launch: Launch) -> dict[str, Any]:
    container = launch.container
    assert container
    entry = entry_words(launch)
    service: dict[str, Any] = {
        "image": container.image,
        "container_name": container.name,
        "restart": container.restart,
        "ports": list(container.ports),
        "volumes": list(container.mounts),
        "networks": list(container.networks),
        "environment": launch.env | dict.fromkeys(container.passed_env) | {n: f"${{{n}}}" for n in launch.withheld},
        "entrypoint": [*entry, "serve"] if entry else None,
        "command": [launch.model, *render_flags(launch.args)],
        "deploy": _gpu_reservation(container.gpus),
    }
    for option in container.options:
        _add_option(service, option)
    return {key: value for key, value in service.items() if value}


def not_held(launch: Launch, form: str) -> list[str]:
    """What an export of this launch as `yaml`, `shell`, `docker` or `compose` lacks."""
    container, lacking = launch.container, list(launch.not_carried)
    if form == "yaml" and container:
        lacking += [f"the container's port {port}" for port in container.ports]
        lacking += [*map(shlex.join, container.options), *(f"the network {name}" for name in container.networks)]
    elif form == "compose" and container:
        lacking += [shlex.join(option) for option in container.options if not _add_option({}, option)]
    elif form in ("docker", "compose") and not container:
        lacking += filter(is_of_the_host, launch.env)
        if _published_on(launch) is None:
            flag = "uds" if "uds" in launch.args else "host"
            lacking.append(f"--{flag} {launch.args[flag]} (the port is published on 127.0.0.1 instead)")
    return lacking


def in_container(launch: Launch, image: str = DEFAULT_IMAGE) -> Launch:
    """A launch on the host, moved into the official image with the paths that it names."""
    if launch.container:
        return launch
    port = launch.args.get("port", 8000)
    host = "127.0.0.1:" if (published := _published_on(launch)) is None else published
    container = Container(
        image=image,
        ports=(f"{host}{port}:{port}",),
        options=(("--ipc", "host"),),
        gpus=launch.env.get("CUDA_VISIBLE_DEVICES", "all"),
    )
    env = {
        name: value for name, value in launch.env.items() if name not in DEVICE_VARIABLES and not is_of_the_host(name)
    }
    args = {name: value for name, value in launch.args.items() if name not in ("host", "uds")}
    moved = launch.but(container=container, args=args, env=env, command=(), directory="", activate="", unset=())
    return with_mounts(moved, moved)


def _published_on(launch: Launch) -> str | None:
    """The address prefix for `--publish`. None for a Unix socket or a host name, which that option cannot take."""
    try:
        address = ipaddress.ip_address(str(launch.args.get("host", "0.0.0.0")).replace("localhost", "127.0.0.1"))
    except ValueError:
        return None
    if "uds" in launch.args:
        return None
    return "" if address.is_unspecified else f"[{address}]:" if address.version == 6 else f"{address}:"


def _flag_lines(launch: Launch) -> list[list[str]]:
    return [render_flag(name, value) for name, value in launch.args.items()]


def _commands(launch: Launch, lines: list[str], command: Sequence[Sequence[str]]) -> str:
    def quoted(word: str) -> str:
        # Every second part is the name in a placeholder.
        parts = enumerate(re.split(r"\$\{(SECRET_\w+)\}", word))
        return "".join(f'"${{{part}}}"' if at % 2 else part and shlex.quote(part) for at, part in parts) or "''"

    needed = [f'export {name}="${{{name}:?{_DEMAND}}}"' for name in launch.withheld]
    body = [*lines, *needed, " \\\n  ".join(" ".join(map(quoted, words)) for words in command)]
    return "\n".join(body) + "\n"


def _gpu_options(runtime: str, gpus: str) -> list[tuple[str, str]]:
    if not gpus:
        return []
    count = counted_gpus(gpus)
    if runtime == "podman":
        names = gpus.split(",") if count is None else map(str, range(count))
        return [("--device", f"nvidia.com/gpu={name}") for name in names]
    if count is not None:
        return [("--gpus", str(count))]
    return [("--gpus", gpus if gpus == "all" else f'"device={gpus}"')]


def _gpu_reservation(gpus: str) -> dict[str, Any] | None:
    if not gpus:
        return None
    count = gpus if gpus == "all" else counted_gpus(gpus)
    which = {"device_ids": gpus.split(",")} if count is None else {"count": count}
    return {"resources": {"reservations": {"devices": [{"driver": "nvidia", **which, "capabilities": ["gpu"]}]}}}


def _add_option(service: dict[str, Any], option: tuple[str, ...]) -> bool:
    flag, value = option[0], option[-1]
    if flag == "--ulimit" and (limit := re.fullmatch(r"(\w+)=(-?[0-9]{1,20})(?::(-?[0-9]{1,20}))?", value)):
        name, soft, hard = limit.groups()
        service.setdefault("ulimits", {})[name] = {"soft": int(soft), "hard": int(hard)} if hard else int(soft)
        return True
    for key, (known, kind) in COMPOSE_OPTIONS.items():
        if known == flag:
            service[key] = [*service.get(key, []), value] if kind is list else True if kind is bool else value
            return True
    return False


def _comments(lines: Sequence[str]) -> str:
    """The lines as comments, with unprintable characters blanked so that nothing can escape from one."""
    printable = ("".join(letter if letter.isprintable() else " " for letter in line) for line in lines)
    return "".join(f"# {line}".rstrip() + "\n" for line in printable)


def _dump(document: dict[str, Any], escape_dollars: bool = False) -> str:
    class Dumper(yaml.SafeDumper):
        def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
            super().increase_indent(flow, indentless=False)

        def ignore_aliases(self, data: Any) -> bool:
            return True

        def text(self, value: str) -> yaml.ScalarNode:
            spelled, style = value.replace("$", "$$") if escape_dollars else value, '"' * (not _PLAIN.fullmatch(value))
            return self.represent_scalar("tag:yaml.org,2002:str", spelled, style or None)

    Dumper.add_representer(str, Dumper.text)
    return yaml.dump(document, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=2**30)
