"""Files from which another tool makes the launch: Helm values, llama-swap's configuration, and recipes."""

import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autotune.launch.compose_service import scalar_text
from autotune.launch.flags import render_flag
from autotune.launch.launch import Container
from autotune.launch.read_command import read_command, read_container
from autotune.launch.reading import Reading, Scope, line_of

_HELM_READ = ("name", "repository", "tag", "modelURL", "requestGPU", "vllmConfig", "env")
_RECIPE_READ = ("recipe_version", "name", "description", "model", "runtime", "container", "defaults", "env", "command")
_FIRST_SWAP_PORT = 5800

Reader = Callable[[dict[str, Any], str, Reading], None]


def template_reader(document: dict[str, Any]) -> Reader | None:
    image, models = document.get("image"), document.get("models")
    if "servingEngineSpec" in document:
        return _read_production_stack
    if isinstance(image, dict) and "repository" in image:
        return _read_chart_values
    if isinstance(models, dict) and any(isinstance(model, dict) and "cmd" in model for model in models.values()):
        return _read_llama_swap
    if isinstance(document.get("model"), dict) and "model_id" in document["model"]:
        return _read_vllm_recipe
    is_recipe = isinstance(document.get("command"), str) and document.keys() & {"defaults", "recipe_version"}
    return _read_recipe if is_recipe else None


def _read_production_stack(document: dict[str, Any], text: str, reading: Reading) -> None:
    for spec in document["servingEngineSpec"]["modelSpec"]:
        line, config = line_of(text, "modelSpec", spec["modelURL"]), dict(spec.get("vllmConfig") or {})
        extra = [scalar_text(word) for word in config.pop("extraArgs", None) or []]
        unread = [key for key in spec if key not in _HELM_READ] + [key for key in config if re.fullmatch(r"v\d", key)]
        flags = {
            re.sub("[A-Z]", lambda capital: f"-{capital[0].lower()}", k): v
            for k, v in config.items()
            if k not in unread
        }
        words = [word for name, value in flags.items() if value is not None for word in render_flag(name, value)]
        scope = _helm_scope(spec, spec.get("requestGPU"), line, reading)
        scope = replace(scope, name=str(spec.get("name", "")), not_carried=tuple(unread))
        read_command(["vllm", "serve", spec["modelURL"], *words, *extra], scope, reading)


def _read_chart_values(document: dict[str, Any], text: str, reading: Reading) -> None:
    image, limits = document["image"], (document.get("resources") or {}).get("limits") or {}
    scope = _helm_scope(image, limits.get("nvidia.com/gpu"), line_of(text, "repository"), reading)
    if not (command := [scalar_text(word) for word in image.get("command") or []]):
        reading.refuse(scope.line, "these are the values of a Helm chart. Give the output of `helm template` instead.")
    read_container(None, command, scope, reading)


def _helm_scope(spec: dict[str, Any], cards: Any, line: int, reading: Reading) -> Scope:
    reading.notice(line, "these are Helm values. What the chart's templates add to them was not read.")
    image = f"{spec['repository']}:{spec.get('tag', 'latest')}"
    env = {
        entry["name"]: scalar_text(entry["value"])
        if "value" in entry
        else reading.unset(line, entry["name"], demanded=True)
        for entry in spec.get("env") or []
    }
    return Scope(line=line, env=env, container=Container(image=image, gpus=f"count={cards}" if cards else ""))


def _read_llama_swap(document: dict[str, Any], text: str, reading: Reading) -> None:
    for name, model in document["models"].items():
        line = line_of(text, "models:", name)
        own = {"MODEL_ID": name, "PORT": document.get("startPort", _FIRST_SWAP_PORT)}
        macros = own | (document.get("macros") or {}) | (model.get("macros") or {})
        command = _filled(str(model.get("cmd", "")), r"\$\{(?:env\.)?([\w-]+)\}", macros, line, reading)
        reading.spend(line, len(command) / 4 + len(text) / 500)
        words = shlex.split(re.sub(r"(?m)^[ \t]*+#.*|\\$", "", command))
        env = {variable: value for variable, _, value in (str(e).partition("=") for e in model.get("env") or [])}
        read_command(words, Scope(line=line, env=env, name=str(name)), reading)
        if reading.found and reading.found[-1].line == line:
            reading.found[-1] = replace(reading.found[-1], name=str(name))
            reading.notice(line, "llama-swap chooses ${PORT} as it starts a model. Its first port stands in for that.")


def _read_recipe(document: dict[str, Any], text: str, reading: Reading) -> None:
    line, values = line_of(text, "command:"), {"model": document.get("model")} | (document.get("defaults") or {})
    command = _filled(document["command"], r"(?<![$\{])\{(\w+)\}", values, line, reading)
    if "{{" in command:  # Where a recipe doubles braces, it does so for all of its JSON.
        command = command.replace("{{", "{").replace("}}", "}")
    image = document.get("container")
    scope = Scope(
        line=line,
        env={str(name): scalar_text(value) for name, value in (document.get("env") or {}).items()},
        container=Container(image=str(image), gpus="all") if image else None,
        not_carried=tuple(str(key) for key in document if key not in _RECIPE_READ),
    )
    reading.notice(line, "this is a recipe. The mounts, patches and nodes that its runner adds were not read.")
    reading.read_script(command, [], scope, reading, "bash")


def _read_vllm_recipe(document: dict[str, Any], text: str, reading: Reading) -> None:
    """Read a recipe of vllm-project/recipes: one server for each variant, with the features that are on by default."""
    model, features = document["model"], document.get("features") or {}
    opt_in = document.get("opt_in_features") or []
    if (document.get("meta") or {}).get("tasks") == ["omni"]:
        reading.refuse(line_of(text, "tasks:"), "this recipe is for vLLM-Omni, whose models autotune cannot measure.")
    enabled = {name: feature for name, feature in features.items() if name not in opt_in}
    for name, variant in (document.get("variants") or {"default": {}}).items():
        line, variant = line_of(text, "variants:", f" {name}:"), variant or {}
        modes = [f["modes"][f.get("default_mode") or next(iter(f["modes"]))] for f in enabled.values() if "modes" in f]
        words, env = [variant.get("model_id") or model["model_id"]], dict[str, str]()
        for part, prefix in [
            (model, "base_"),
            (variant, "extra_"),
            *((each, "") for each in [*enabled.values(), *modes]),
        ]:
            words += part.get(f"{prefix}args") or []
            env |= {str(key): scalar_text(value) for key, value in (part.get(f"{prefix}env") or {}).items()}
        scope = Scope(line=line, env=env, name=str(name))
        read_command(["vllm", "serve", *map(scalar_text, words)], scope, reading)
    reading.default_service = "default"
    others = [name for name in document.get("variants") or {} if name != "default"]
    unread = [f"the feature {name}" for name in features if name in opt_in]
    unread += [key for key in ("hardware_overrides", "strategy_overrides", "dependencies") if document.get(key)]
    unread += ["docker_image"] * ("docker_image" in model)
    reading.notice(
        line_of(text, "model_id"),
        "this is a recipe, read for one GPU. Flags after -- go on top."
        + f" --service chooses another variant: {', '.join(map(str, others))}." * bool(others)
        + f" Left out: {', '.join(unread)}." * bool(unread),
    )


def _filled(text: str, placeholder: str, values: dict[str, Any], line: int, reading: Reading) -> str:
    """The text with its placeholders filled in. A value may hold placeholders too."""
    known = {name: scalar_text(value) for name, value in (values | reading.variables).items() if value is not None}

    def filled(match: re.Match[str]) -> str:
        reading.spend(line, 1 + len(known.get(match[1], "")) / 10)
        return known[match[1]] if match[1] in known else reading.unset(line, match[1])

    for _ in range(3):
        text = re.sub(placeholder, filled, text)
    return text
