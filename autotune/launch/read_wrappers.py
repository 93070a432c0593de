"""Programs that start another one: what each does to its environment, and whether trials keep it."""

import itertools
import os
import re
from dataclasses import replace
from typing import NamedTuple

from autotune.launch.launch import APPTAINER
from autotune.launch.reading import Reading, Scope

SHELLS = ("bash", "sh", "zsh", "dash")
_DROPPED = (
    *("exec", "nohup", "setsid", "sudo", "doas", "env", "time", "command"),
    *("stdbuf", "timeout", "tini", "dumb-init", "nice", "ionice", "chrt"),
)
_PLACING = ("systemd-run", "systemd-inhibit", "srun", "prlimit")
"""Wrappers that put the server under limits or a scheduler, which exports then lack."""
_KEPT = ("uv", "uvx", "conda", "mamba", "micromamba", "poetry", "pixi", "taskset", "numactl", *APPTAINER)
"""Wrappers that trials keep, since they decide which vLLM runs, or on which cores."""
_WRAPPERS = (*_DROPPED, *_PLACING, *_KEPT)
_PROGRAM = re.compile(r"vllm|python[\d.]*|docker|podman|nerdctl|.+\.sh|" + "|".join(SHELLS))
_TAKE_A_NAME = ("-n", "--name", "-p", "--prefix", "--with", "--from", "--python", "-u", "-e", "--unit", "-J")
_ISOLATING = ("-e", "--cleanenv", "-C", "--containall", "--compat", "--net", "--env-file", "instance")


class Unwrapped(NamedTuple):
    kept: list[str]
    """The wrappers' words that stay before the command in trials."""
    command: list[str]
    scope: Scope


def unwrap(words: list[str], scope: Scope, reading: Reading) -> Unwrapped:
    kept: list[str] = []
    while words and (program := os.path.basename(words[0])) in _WRAPPERS:
        reading.spend(scope.line, len(words) / 4)
        starts = (i for i in range(1, len(words)) if _starts_command(words, i) and not _is_subcommand(words, i))
        start = next(starts, len(words))
        own, words = words[:start], words[start:]
        if program in APPTAINER:
            own, scope = _apptainer(own, scope, reading, runs_vllm="vllm" in " ".join([*own, *words]), command=words)
        if program in _KEPT:
            kept += own
        elif program == "systemd-run":
            scope = _systemd_run(own, scope)
        elif program in _PLACING:
            scope = replace(scope, not_carried=(*scope.not_carried, program))
        else:
            scope = _environment_after(program, own, scope, reading)
    return Unwrapped(kept, words, scope)


def starts_program(words: list[str], index: int) -> bool:
    name = os.path.basename(words[index])
    # An environment or a package is often called vllm too.
    is_value = words[index - 1] in _TAKE_A_NAME and words[index + 1 : index + 2] != ["serve"]
    return bool(_PROGRAM.fullmatch(name) or name in _WRAPPERS) and "=" not in words[index] and not is_value


def _starts_command(words: list[str], index: int) -> bool:
    """Whether the wrapped command starts at `index`.

    The plain wrappers take only options, their values, numbers and assignments before it.
    """
    is_own = re.match(r"[-+\d\0]|\w+=", words[index]) or re.fullmatch(r"-[ugCUcnpoesk]|--[a-z]+", words[index - 1])
    return starts_program(words, index) or (os.path.basename(words[0]) in _DROPPED and not is_own)


def _environment_after(program: str, own: list[str], scope: Scope, reading: Reading) -> Scope:
    """The scope after a wrapper. `env` can remove variables, and `sudo` removes all unless it is told to keep them."""
    env, options = scope.env, {word.partition("=")[0] for word in own if word.startswith("-")}
    reading.known("".join(word for word in own if program in ("env", "sudo") and not re.match(r"\w+=", word)))
    if program == "env":
        if options - {"-i", "-", "--", "--ignore-environment", "-u", "--unset"}:
            reading.refuse(scope.line, "of the options of `env`, only -i and -u are followed. Remove the others.")
        removed = env if options & {"-i", "-", "--ignore-environment"} else _option_values(own, "-u", "--unset")
        env = {name: value for name, value in env.items() if name not in removed}
    elif program in ("sudo", "doas") and not any(re.fullmatch(r"-\w*E\w*|--preserve-env", word) for word in own):
        listed = ",".join(word.partition("=")[2] for word in own if word.startswith("--preserve-env=")).split(",")
        env = {name: value for name, value in env.items() if name in listed}
    return replace(scope, env=env | _assignments(own))


def _is_subcommand(words: list[str], index: int) -> bool:
    return words[index] == "exec" and os.path.basename(words[0]) in (*APPTAINER, "pixi")


def _assignments(words: list[str]) -> dict[str, str]:
    return {name: value for name, _, value in (w.partition("=") for w in words if re.match(r"[A-Za-z_]\w*=", w))}


def _option_values(words: list[str], *names: str) -> list[str]:
    apart = [value for option, value in itertools.pairwise(words) if option in names]
    return apart + [word.partition("=")[2] for word in words if "=" in word and word.partition("=")[0] in names]


def _systemd_run(words: list[str], scope: Scope) -> Scope:
    """The scope after `systemd-run`. The shell's variables are inherited with `--scope`, and not by a service."""
    properties = _assignments(_option_values(words, "-p", "--property"))
    given = [*_option_values(words, "-E", "--setenv"), *properties.pop("Environment", "").split()]
    env = {name: value for name, value in scope.env.items() if "--scope" in words or name in given}
    lacking = (f"systemd-run {name}" for name in properties)
    return replace(scope, env=env | _assignments(given), not_carried=(*scope.not_carried, *lacking))


def _apptainer(
    words: list[str], scope: Scope, reading: Reading, runs_vllm: bool, command: list[str]
) -> tuple[list[str], Scope]:
    """Apptainer's words without `--env`, and the scope inside it.

    It shares the host's network and variables, so it can stand before `vllm` as any wrapper does.
    """
    direct = "exec" in words and command[:1] != [] and os.path.basename(command[0]) not in SHELLS
    if runs_vllm and "pull" not in words and "build" not in words and (not direct or set(words) & set(_ISOLATING)):
        reading.refuse(
            scope.line,
            "this is an Apptainer launch, which is followed only as `apptainer exec IMAGE vllm serve` with the "
            "host's variables and network. Write it so.",
        )
    given = _option_values(words, "--env")
    inside = {re.sub("^(APPTAINER|SINGULARITY)ENV_", "", name): value for name, value in scope.env.items()}
    env = inside | _assignments([part for value in given for part in re.split(r",(?=\w+=)", value)])
    return [word for word in words if word not in given and word.partition("=")[0] != "--env"], replace(scope, env=env)
