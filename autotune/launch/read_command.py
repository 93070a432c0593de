"""Recognising vLLM in one command, through whatever wraps it."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import replace

from autotune.errors import InputError
from autotune.launch.flags import find_mentions, parse_flags
from autotune.launch.launch import Launch
from autotune.launch.read_docker import read_run
from autotune.launch.reading import Found, Reading, Scope
from autotune.launch.secret_signs import is_secret
from autotune.launch.secrets import PLACEHOLDER, secret_variable

RunScript = Callable[[str, list[str], Scope], None]
"""Reads shell text, given its positional parameters."""

_SHELLS = ("bash", "sh", "zsh", "dash")
_DROPPED_WRAPPERS = (
    "exec",
    "nohup",
    "setsid",
    "sudo",
    "env",
    "time",
    "command",
    "stdbuf",
    "timeout",
    "tini",
    "dumb-init",
    "nice",
)
# These decide which vLLM runs, or on which cores.
_KEPT_WRAPPERS = ("uv", "uvx", "conda", "mamba", "micromamba", "poetry", "pixi", "taskset", "numactl")
_PROGRAM = re.compile(r"vllm|python[\d.]*|docker|podman|nerdctl|" + "|".join(_SHELLS))
_SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.api_server")
_ONLY_VLLM_HAS = {"max-model-len", "gpu-memory-utilization", "max-num-seqs", "enforce-eager", "kv-cache-dtype"}
_JUST_TEXT = ("echo", "printf", "pkill", "pgrep", "grep", "logger", "which", "type", "log", "info")


def read_command(words: list[str], scope: Scope, reading: Reading, run_script: RunScript) -> None:
    """Adds to `reading.found` if the command starts a vLLM server."""
    kept: list[str] = []
    while words and (program := os.path.basename(words[0])) in (*_DROPPED_WRAPPERS, *_KEPT_WRAPPERS):
        start = next((i for i in range(1, len(words)) if _starts_program(words, i)), len(words))
        if program in _KEPT_WRAPPERS:
            kept += words[:start]
        else:
            assigned = (word.partition("=") for word in words[1:start] if re.match(r"[A-Za-z_]\w*=", word))
            scope = replace(scope, env=scope.env | {name: value for name, _, value in assigned})
        words = words[start:]
    if not words:
        return
    program = os.path.basename(words[0])
    if program in ("docker", "podman", "nerdctl") and not scope.container:
        if "run" in words[1:] and "compose" not in words[: words.index("run")]:
            inside, entry, command = read_run(words[words.index("run") + 1 :], program, scope, reading)
            read_container(entry, command, inside, reading, run_script)
    elif program in _SHELLS:
        at = next((i for i, word in enumerate(words[:-1]) if re.fullmatch(r"-\w*c\w*", word)), None)
        if at is not None:
            run_script(words[at + 1], words[at + 3 :], scope)
    elif program in ("tmux", "screen"):
        _read_session(words, scope, reading, run_script)
    elif served := _served(words):
        _found(kept, *served, scope, reading)
    elif program not in _JUST_TEXT and any(_served(words[i:]) for i in range(1, len(words))):
        reading.known(words[0])
        reading.refuse(
            scope.line, f"vLLM is started through `{program}`, which autotune cannot follow. Start it directly."
        )
    elif "\0" in program and words[1:2] in (["serve"], ["-m"], ["run"]):
        reading.known(words[0])


def read_container(
    entry: list[str] | None, command: list[str], scope: Scope, reading: Reading, run_script: RunScript
) -> None:
    """`entry` is None where the image's own entry point runs. The official one is `vllm serve`."""
    assert scope.container
    if entry is None and not (command and _starts_program(["", *command], 1)):
        named = {mention.name for mention in find_mentions(command)[1]}
        if "vllm" not in scope.container.image.lower() and not named & _ONLY_VLLM_HAS:
            return
        entry = ["vllm"] if command[:1] == ["serve"] else ["vllm", "serve"]
    read_command([*(entry or []), *command], scope, reading, run_script)


def _starts_program(words: list[str], index: int) -> bool:
    name = os.path.basename(words[index])
    # An environment or a package is often called vllm too.
    is_value = words[index - 1] in ("-n", "--name", "-p", "--prefix", "--with", "--from", "--python", "-u", "-e")
    is_program = _PROGRAM.fullmatch(name) or name in (*_DROPPED_WRAPPERS, *_KEPT_WRAPPERS)
    return bool(is_program) and "=" not in words[index] and (not is_value or words[index + 1 : index + 2] == ["serve"])


def _served(words: list[str]) -> tuple[list[str], list[str]] | None:
    """The command that stands for `vllm`, and the words after `serve`."""
    program = os.path.basename(words[0])
    if program == "vllm" and words[1:2] == ["serve"]:
        return words[:1], words[2:]
    if re.fullmatch(r"python[\d.]*", program) and "-m" in words[1:-1]:
        module, *rest = words[words.index("-m") + 1 :]
        if module in _SERVER_MODULES or (module == "vllm.entrypoints.cli.main" and rest[:1] == ["serve"]):
            # The same interpreter, through the entry point that every version has.
            return [words[0], "-m", "vllm.entrypoints.cli.main"], rest[module not in _SERVER_MODULES :]
    return None


def _read_session(words: list[str], scope: Scope, reading: Reading, run_script: RunScript) -> None:
    for index, word in enumerate(words[1:], 1):
        if " " in word and "vllm" in word:
            return run_script(word, [], scope)
        if _served(words[index:]) or word in _SHELLS:
            return read_command(words[index:], scope, reading, run_script)
    return None


def _found(wrappers: list[str], command: list[str], words: list[str], scope: Scope, reading: Reading) -> None:
    withheld, words = _without_unknown_secrets(words, reading)
    env, passed = {}, []
    for name, value in scope.env.items():
        unknowns = reading.unknowns_in(value)
        if unknowns and is_secret(name):
            withheld.append(name)
        elif [unknown.variable for unknown in unknowns] == [name] and not reading.in_empty_environment(value):
            passed.append(name)
        else:
            env[name] = reading.known(value)
    words = [reading.known(word) for word in words]
    if any(word.startswith("--help") or word == "-h" for word in words):
        return
    try:
        model, args = parse_flags(words)
    except InputError as error:
        reading.refuse(scope.line, str(error))
    container = scope.container and scope.container.but(passed_env=tuple(passed))
    if container:
        options = [word for option in container.options for word in option]
        reading.known(
            "".join([container.image, container.gpus, container.name, *container.ports, *container.mounts, *options])
        )
    command = [reading.known(word) for word in _resolve(wrappers, command, scope, reading)]
    withheld += [name for word in words for name in PLACEHOLDER.findall(word) if name.startswith("SECRET_")]
    launch = Launch(
        model=model,
        args=args,
        env=env,
        command=() if command == ["vllm"] else command,
        directory="" if container else reading.known(scope.directory),
        activate="" if container or scope.activate.startswith("conda:") else reading.known(scope.activate),
        container=container,
        withheld=sorted(set(withheld)),
        not_carried=scope.not_carried,
    )
    reading.found.append(Found(launch, scope.line, scope.name))


def _without_unknown_secrets(words: list[str], reading: Reading) -> tuple[list[str], list[str]]:
    """A key that comes from the environment need not be known: it is left to the environment."""
    withheld, dropped = [], set[int]()
    for mention in find_mentions(words)[1]:
        if (variable := secret_variable(mention.name)) and any(map(reading.unknowns_in, mention.values)):
            withheld.append(variable)
            dropped.update(range(mention.start, mention.stop))
    return withheld, [reading.with_placeholders(word) for index, word in enumerate(words) if index not in dropped]


def _resolve(wrappers: list[str], command: list[str], scope: Scope, reading: Reading) -> list[str]:
    """The command, with the program that the file's activated environment would supply."""
    program, *rest = command
    if scope.container or wrappers:
        return [*wrappers, *command]
    if "/" in program:
        return [scope.host_path(reading, program), *rest]
    if not scope.activate.startswith("conda:"):
        return [os.path.join(os.path.dirname(scope.activate), program), *rest]
    name = reading.known(scope.activate.removeprefix("conda:"))
    homes = [name] if "/" in name else [f"{root}/envs/{glob.escape(name)}" for root in ("~/*", "~/.conda", "/opt/*")]
    found = [path for home in homes for path in sorted(glob.glob(os.path.expanduser(f"{home}/bin/{program}")))]
    return (
        [found[0], *rest]
        if found
        else ["conda", "run", "--no-capture-output", "-p" if "/" in name else "-n", name, *command]
    )
