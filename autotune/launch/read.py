"""Reading a user's launch file, of whatever kind. No file is ever executed."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files import check_characters, parse_yaml, read_text
from autotune.launch.flags import parse_flags
from autotune.launch.launch import Launch
from autotune.launch.read_compose import read_compose
from autotune.launch.read_config import config_words
from autotune.launch.read_kubernetes import read_kubernetes
from autotune.launch.read_shell import Script
from autotune.launch.read_systemd import read_systemd
from autotune.launch.read_templates import template_reader
from autotune.launch.reading import Found, Reading, Scope, line_of

_LOST_INDENTATION = "the YAML seems to have lost its indentation, as happens in copying from a web page. Restore it."
_WAY_OUT = "If the server is up, `autotune import --running -o serve.sh` reads its launch however it was started."
_NESTED_KEYS = ("services", "image", "containers", "metadata", "spec", "command", "environment")


def read_launch(
    path: Path, service: str | None = None, text: str | None = None, variables: Mapping[str, str] | None = None
) -> tuple[Launch, list[str]]:
    """The launch and notices. `service` chooses among several, by name or line. `text` stands in for the file's."""
    reading = Reading(path, dict(variables or {}), texts=[read_text(path) if text is None else text])
    try:
        _read(reading.texts[0], reading)
        if not reading.found:
            absent = f"{path} does not start vLLM: it has no `vllm serve`, and no container that runs it."
            raise InputError(" ".join([absent, *reading.notices]))
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to follow. Keep just the launch. {_WAY_OUT}") from None
    except InputError as error:
        raise InputError(f"{error} {_WAY_OUT}") from None
    launch = expand_config(_choose(reading, service).launch, path.absolute().parent, reading.notices)
    check_characters(launch.model_dump(), path)
    if not launch.model:
        raise InputError(f"{path} starts vLLM without naming a model. Add one. {_WAY_OUT}")
    unused = (name for name in reading.variables if not name.isdecimal() and name not in "".join(reading.texts))
    return launch, [*reading.notices, *(f"--var {name} does nothing: {path} has no such variable." for name in unused)]


def parse_variables(options: Iterable[str]) -> dict[str, str]:
    """The values of `--var`."""
    variables = {}
    for name, equals, value in (option.partition("=") for option in options):
        if not equals or not re.fullmatch(r"[A-Za-z_][\w-]*|[1-9][0-9]?", name):
            raise InputError(f"--var {name}: write NAME=VALUE, or 1=VALUE for the file's first argument.")
        variables[name] = value
    return variables


def kind_of(path: Path, text: str) -> str:
    first = next((line for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")), "")
    if re.search(r"^\s*\[(Service|Container)\]\s*$", text, re.MULTILINE) and first.lstrip().startswith("["):
        return "systemd"
    looks_like_yaml = re.match(r"""\s*(---|\{\s*("|$)|["']?[\w.-]+["']?:(\s|$))""", first) and not text.startswith("#!")
    return "yaml" if path.suffix.lower() in (".yaml", ".yml") or looks_like_yaml else "shell"


def expand_config(launch: Launch, folder: Path, notices: list[str]) -> Launch:
    """Put the flags of a `--config` file in its place. As in vLLM, the command line wins."""
    if (name := launch.args.get("config")) is None:
        return launch
    path = (
        launch.container.host_path(str(name)) if launch.container else os.path.join(folder, launch.directory, str(name))
    )
    if path is None:
        raise InputError(
            f"--config {name} is inside the container, in no mounted folder, so it cannot be read. Mount it."
        )
    stored = _config_launch(parse_yaml(read_text(Path(path)), path), Path(path), notices)
    args = {flag: value for flag, value in (stored.args | launch.args).items() if flag != "config"}
    return launch.but(model=launch.model or stored.model, args=args)


def _read(text: str, reading: Reading) -> None:
    kind = kind_of(reading.path, text)
    if kind == "systemd":
        read_systemd(text, reading)
    elif kind == "yaml":
        _read_yaml(text, reading)
    elif windows := re.search(r"^(\$[\w:]+ *=|@echo |.* [`^] *$)", text, re.MULTILINE | re.IGNORECASE):
        line = text.count("\n", 0, windows.start()) + 1
        reading.refuse(
            line, "this is PowerShell or a batch file. autotune runs in WSL2: give it the same command in bash."
        )
    else:
        script, given = Script(reading, Scope(line=1)), reading.variables
        positions = range(1, max((int(name) for name in given if name.isdecimal()), default=0) + 1)
        script.words.parameters = [given[n] if n in given else reading.unset(1, n) for n in map(str, positions)]
        # A command copied from a terminal keeps its prompt.
        script.read(re.sub(r"\A\s*\$ ", "", text))


def _read_yaml(text: str, reading: Reading) -> None:
    flat = not re.search(r"^[ \t]+[\w-]", text, re.MULTILINE)
    if flat and (key := re.search(r"^(services|containers|spec):\s*$", text, re.MULTILINE)):
        reading.refuse(line_of(text, key[1] + ":"), _LOST_INDENTATION)
    # In double quotes most Windows paths fail to parse, and a few are silently changed, as C:\\new is.
    if quoted := re.search(r"""^[^#'\n]*"[A-Za-z]:\\[^\\]""", text, re.MULTILINE):
        line = text.count("\n", 0, quoted.start()) + 1
        reading.refuse(line, "a Windows path in double quotes is read as escapes. Use single quotes.")
    # kubectl takes a key that is given twice, and compose does not.
    documents = parse_yaml(text, reading.path, last_key_wins=bool(re.search("^apiVersion:", text, re.MULTILINE)))
    first = documents[0] if documents and isinstance(documents[0], dict) else {}
    try:
        if isinstance(first.get("services"), dict):
            read_compose(first, text, reading)
        elif "apiVersion" in first and not first.keys() & {"containers", "image"}:
            read_kubernetes(documents, text, reading)
        elif read_template := template_reader(first):
            read_template(first, text, reading)
        elif misplaced := [key for key in _NESTED_KEYS if key in first]:
            reading.refuse(line_of(text, misplaced[-1] + ":"), _LOST_INDENTATION)
        else:
            reading.found.append(Found(_config_launch(documents, reading.path, reading.notices), line=1))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(
            f"{reading.path} has a part that is not laid out as its format asks. Check its indentation."
        ) from None


def _config_launch(documents: list[Any], path: Path, notices: list[str]) -> Launch:
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} is not a vLLM configuration, a compose file or a Kubernetes manifest.")
    try:
        model, args = parse_flags(config_words(documents[0]))
    except TypeError:
        raise InputError(f"{path} has a value that vLLM cannot take as a flag. Put it in quotes.") from None
    notices += [
        f"vLLM ignores `{key}: false` in a config file. It is taken as meant, and exported as `no-{key}: true`."
        for key, value in documents[0].items()
        if value is False and re.match("enable|async", str(key))
    ]
    return Launch(model=model, args=args)


def _choose(reading: Reading, service: str | None) -> Found:
    # The same command twice, as in a retry, is one server.
    found = list({item.launch.model_dump_json(): item for item in reversed(reading.found)}.values())[::-1]
    chosen = [item for item in reading.found if service in (item.name, str(item.line))] if service else found
    if len(chosen) == 1:
        return chosen[0]
    listing = "; ".join(f"--service {item.name or item.line} (line {item.line}, {item.launch.model})" for item in found)
    problem = f"has no single server {service!r}" if service else f"starts {len(found)} servers"
    raise InputError(f"{reading.path} {problem}. Choose one: {listing}.")
