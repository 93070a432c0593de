"""Recognising vLLM in one command, through whatever wraps it."""

import contextlib
import glob
import itertools
import os
import re

from autotune.errors import InputError
from autotune.files import TYPED_FILE_LIMIT
from autotune.launch.flags import find_mentions, parse_flags
from autotune.launch.launch import Launch
from autotune.launch.read_docker import read_run
from autotune.launch.read_wrappers import SHELLS, starts_program, unwrap
from autotune.launch.reading import Found, Reading, Scope
from autotune.launch.secret_signs import is_secret
from autotune.launch.secrets import PLACEHOLDER, secret_variable

_SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.api_server")
_ONLY_VLLM_HAS = {"max-model-len", "gpu-memory-utilization", "max-num-seqs", "enforce-eager", "kv-cache-dtype"}
_OTHER_LANGUAGE = re.compile(r"#!.*(\b(python|perl|node)|\n'''exec')")
_JUST_TEXT = ("echo", "printf", "pkill", "pgrep", "grep", "logger", "which", "type", "log", "info")


def read_command(words: list[str], scope: Scope, reading: Reading) -> None:
    """Adds to `reading.found` if the command starts a vLLM server."""
    reading.spend(scope.line, 2 + len(words) / 2 + len(scope.env) / 20)
    kept, words, scope = unwrap(words, scope, reading)
    if not words:
        return
    program = os.path.basename(words[0])
    if program in ("docker-compose", "podman-compose") and not scope.container:
        reading.read_compose(words[1:], scope, reading)
    elif program in ("docker", "podman", "nerdctl") and not scope.container:
        if words[1:2] == ["compose"]:
            reading.read_compose(words[2:], scope, reading)
        elif "run" in words[1:] and "compose" not in words[: words.index("run")]:
            inside, entry, command = read_run(words[words.index("run") + 1 :], program, scope, reading)
            read_container(entry, command, inside, reading)
    elif program in SHELLS:
        at = next((i for i, word in enumerate(words[:-1]) if re.fullmatch(r"-\w*c\w*", word)), None)
        if at is not None:
            reading.read_script(words[at + 1], words[at + 3 :], scope, reading, (words + words[:1])[at + 2])
        elif script := list(itertools.dropwhile(lambda word: word.startswith("-") or word == "pipefail", words[1:])):
            _read_script(script, scope, reading)
    elif program in ("tmux", "screen"):
        _read_session(words, scope, reading)
    elif served := served_by(words):
        _found(kept, *served, scope, reading)
    elif program not in _JUST_TEXT and any(served_by(words[i : i + 9]) for i in range(1, len(words))):
        reading.known(words[0])
        reading.refuse(
            scope.line, f"vLLM is started through `{program}`, which autotune cannot follow. Start it directly."
        )
    elif "\0" in program and words[1:2] in (["serve"], ["-m"], ["run"]):
        reading.known(words[0])
    elif program.endswith(".sh") or ("/" in words[0] and scope.file_on_host(reading, words[0])):
        _read_script(words, scope, reading)


def read_container(entry: list[str] | None, command: list[str], scope: Scope, reading: Reading) -> None:
    """Read a container's command. `entry` is None for the image's own entry point, `vllm serve` in the official one."""
    assert scope.container
    if entry is None and not (command and starts_program(["", *command], 1)):
        named = {mention.name for mention in find_mentions(command)[1]}
        if "vllm" not in scope.container.image.lower() and not named & _ONLY_VLLM_HAS:
            return
        entry = ["vllm"] if command[:1] == ["serve"] else ["vllm", "serve"]
    read_command([*(entry or []), *command], scope, reading)


def _read_script(words: list[str], scope: Scope, reading: Reading) -> None:
    """Read a script that the command runs. One that does not mention vLLM is skipped, as a step before the launch."""
    name, *parameters = words
    if (path := scope.file_on_host(reading, name)) is None:
        shown = reading.in_empty_environment(name) or "a script"
        return reading.notice(scope.line, f"{shown} was not found on this host, and so was not read.")
    with contextlib.suppress(UnicodeDecodeError, OSError), open(path, encoding="utf-8") as file:
        head = file.read(TYPED_FILE_LIMIT)
        reading.spend(scope.line, 5 + len(head) / 500)
        may_launch = "vllm" in head.lower() and re.search(r"\bserve\b|api_server|\brun\b|\.sh\b", head)
        if (may_launch or re.search(r"(docker|podman)[ -]compose", head)) and not _OTHER_LANGUAGE.match(head):
            reading.read_script(reading.include(path), parameters, scope, reading, name if scope.container else path)
    return None


def served_by(words: list[str]) -> tuple[list[str], list[str]] | None:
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


def _read_session(words: list[str], scope: Scope, reading: Reading) -> None:
    for index, word in enumerate(words[1:], 1):
        if " " in word and "vllm" in word:
            return reading.read_script(word, [], scope, reading, "sh")
        if served_by(words[index:]) or word in SHELLS:
            return read_command(words[index:], scope, reading)
    return None


def _found(wrappers: list[str], command: list[str], words: list[str], scope: Scope, reading: Reading) -> None:
    reading.spend(scope.line, 20)
    withheld, words = _without_unknown_secrets(words, reading)
    env, passed = {}, []
    for name, value in scope.env.items():
        unknowns = reading.unknowns_in(value)
        # The launch hands on whatever its own environment has under this name, if anything.
        handed_on = [u.variable for u in unknowns] == [name] and not reading.in_empty_environment(value)
        if handed_on and not unknowns[0].demanded:
            passed.append(name)
            withheld += [name] * bool(scope.container and is_secret(name))
        elif unknowns and (handed_on or is_secret(name) or name in reading.withheld):
            withheld.append(name)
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
    """Drop the secret flags whose values come from the environment. Returns their variables and the other words."""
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
    if "/" in name:
        return [os.path.join(scope.host_path(reading, name), "bin", program), *rest]
    reading.spend(scope.line, 500)
    usual = (f"{root}/envs/{glob.escape(name)}/bin/{program}" for root in ("~/*", "~/.conda", "/opt/*"))
    if found := [path for pattern in usual for path in sorted(glob.glob(os.path.expanduser(pattern)))]:
        reading.notice(scope.line, f"the conda environment {name} is taken to be the one that has {found[0]}.")
        return [found[0], *rest]
    return ["conda", "run", "--no-capture-output", "-n", name, *command]
