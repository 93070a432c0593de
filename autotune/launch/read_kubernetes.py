"""Kubernetes manifests. Their server is tuned as a container on this host."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autotune.launch.compose_service import scalar_text
from autotune.launch.launch import Container
from autotune.launch.read_command import read_container
from autotune.launch.reading import Reading, Scope, line_of

_READ = ("containers", "volumes", "name", "image", "command", "args", "env", "envFrom", "resources", "volumeMounts")


def read_kubernetes(documents: list[Any], text: str, reading: Reading) -> None:
    maps = {
        d["metadata"]["name"]: d.get("data") or {}
        for d in documents
        if isinstance(d, dict) and d.get("kind") == "ConfigMap"
    }
    for pod in _pods(documents):
        folders = {v["name"]: v["hostPath"]["path"] for v in pod.get("volumes") or [] if "hostPath" in v}
        for spec in pod["containers"]:
            line = line_of(text, "containers:", spec.get("image", ""))
            env = _environment(spec, maps, line, reading)
            limits = (spec.get("resources") or {}).get("limits") or {}
            cards = limits.get("nvidia.com/gpu")
            unread = [*(key for key in {**pod, **spec} if key not in _READ), *(f"limits.{key}" for key in limits)]
            mounts = [
                f"{folders[m['name']]}:{m['mountPath']}{':ro' * bool(m.get('readOnly'))}"
                for m in spec.get("volumeMounts") or []
                if m["name"] in folders
            ]
            container = Container(
                image=str(spec.get("image", "")), mounts=mounts, gpus=f"count={cards}" if cards else ""
            )
            entry, command = (
                [_expand(scalar_text(w), env) for w in spec.get(key) or []] for key in ("command", "args")
            )
            scope = Scope(line=line, env=env, container=container, name=str(spec.get("name", "")))
            scope = replace(scope, not_carried=tuple(str(key) for key in unread if key != "limits.nvidia.com/gpu"))
            read_container(entry or None, command, scope, reading)


def _pods(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and isinstance(value.get("containers"), list):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _pods(item)


def _environment(spec: dict[str, Any], maps: dict[str, Any], line: int, reading: Reading) -> dict[str, str]:
    env: dict[str, str] = {}
    for source in spec.get("envFrom") or []:
        if (name := source.get("configMapRef", {}).get("name")) in maps:
            env |= {key: scalar_text(value) for key, value in maps[name].items()}
        else:
            reading.notices.append(
                f"Line {line}: this container takes variables from the cluster (envFrom), which are not read."
            )
    for entry in spec.get("env") or []:
        reference = entry.get("valueFrom", {}).get("configMapKeyRef", {})
        mapped = maps.get(reference.get("name"), {}).get(reference.get("key"))
        value = mapped if "valueFrom" in entry else "" if entry.get("value") is None else entry["value"]
        optional = any(source.get("optional") for source in entry.get("valueFrom", {}).values())
        unset = reading.unset(line, entry["name"], demanded=not optional)
        env[entry["name"]] = unset if value is None else _expand(scalar_text(value), env)
        reading.spend(line, 1 + len(env[entry["name"]]) / 100)
    return env


def _expand(word: str, env: dict[str, str]) -> str:
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: env.get(match[1], match[0]) if match[1] else "$", word)
