"""Reading a user's launch file, of whatever kind. No file is ever executed."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from autotune.errors import InputError
from autotune.files import check_characters, parse_yaml, read_text
from autotune.launch.launch import Launch
from autotune.launch.read_compose import read_compose, read_compose_command
from autotune.launch.read_config import check_is_config, config_launch
from autotune.launch.read_kubernetes import read_kubernetes
from autotune.launch.read_markdown import is_markdown, launch_blocks
from autotune.launch.read_systemd import read_systemd
from autotune.launch.read_templates import template_reader
from autotune.launch.reading import Found, Reading, Scope, laid_out, line_of
from autotune.launch.shell.script import read_script

_LOST_INDENTATION = "the YAML seems to have lost its indentation, as happens in copying from a web page. Restore it."
_MOST_VALUES = 10_000
_WAY_OUT = "If the server is up, `autotune import --running -o serve.sh` reads its launch however it was started."
_NESTED_KEYS = ("services", "image", "containers", "metadata", "spec", "command", "environment")


def read_launch(
    path: Path,
    service: str | None = None,
    text: str | None = None,
    variables: Mapping[str, str] | None = None,
    withheld: tuple[str, ...] = (),
) -> tuple[Launch, list[str]]:
    """Read a launch file, and return the launch and notices.

    `service` chooses among several servers, by name or line. `text` stands in for the file's contents.
    `variables` are those of `--var`. The launch's `withheld` variables need no value.
    """
    reading = new_reading(path, variables, withheld)
    reading.texts.append(read_text(path) if text is None else text)
    try:
        _read(reading.texts[0], kind_of(path, reading.texts[0]), reading)
        if not reading.found:
            absent = f"{path} does not start vLLM: it has no `vllm serve`, and no container that runs it."
            raise InputError(" ".join([absent, *reading.notices]))
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to follow. Keep just the launch. {_WAY_OUT}") from None
    except InputError as error:
        raise InputError(f"{error} {_WAY_OUT}") from None
    launch = _choose(reading, service).launch
    if (config := config_path(launch, path.absolute().parent)) in reading.written:
        raise InputError(f"{path} writes {config} as it runs, and the file is never run. {_WAY_OUT}")
    launch = expand_config(launch, path.absolute().parent, reading.notices)
    if json.dumps(launch.args, default=str).count(", ") > _MOST_VALUES:
        raise InputError(f"{path} gives vLLM more than the limit of {_MOST_VALUES:,} values. Trim its lists.")
    check_characters(launch.model_dump(), path)
    if not launch.model:
        raise InputError(f"{path} starts vLLM without naming a model. Add one. {_WAY_OUT}")
    unused = (name for name in reading.variables if not name.isdecimal() and name not in "".join(reading.texts))
    return launch, [*reading.notices, *(f"--var {name} does nothing: {path} has no such variable." for name in unused)]


def new_reading(path: Path, variables: Mapping[str, str] | None = None, withheld: tuple[str, ...] = ()) -> Reading:
    return Reading(path, _read_inner_script, read_compose_command, dict(variables or {}), withheld)


def parse_variables(options: Iterable[str]) -> dict[str, str]:
    """The values of `--var`."""
    variables = {}
    for name, equals, value in (option.partition("=") for option in options):
        if not equals or not re.fullmatch(r"[A-Za-z_][\w-]*|[1-9][0-9]?", name):
            raise InputError(f"--var {name}: write NAME=VALUE, or 1=VALUE for the file's first argument.")
        variables[name] = value
    return variables


def kind_of(path: Path, text: str) -> str:
    if is_markdown(path, text):
        return "markdown"
    first = next((line for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")), "")
    # A script may write a unit, in a here-document.
    is_unit = first.lstrip().startswith("[") or path.suffix in (".service", ".container") or "<<" not in text
    if is_unit and re.search(r"^[ \t]*\[(Service|Container)\][ \t]*$", text, re.MULTILINE):
        return "systemd"
    looks_like_yaml = re.match(r"""\s*(---|\{\s*("|$)|["']?[\w.-]+["']?:(\s|$))""", first) and not text.startswith("#!")
    return "yaml" if path.suffix.lower() in (".yaml", ".yml") or looks_like_yaml else "shell"


def config_path(launch: Launch, folder: Path) -> str | None:
    """Where the file of the launch's `--config` is on this host; None without that flag."""
    if (name := launch.args.get("config")) is None:
        return None
    if launch.container is None:
        return os.path.normpath(os.path.join(folder, launch.directory, str(name)))
    if (path := launch.container.host_path(str(name))) is None:
        raise InputError(
            f"--config {name} is inside the container, in no mounted folder, so it cannot be read. Mount it."
        )
    return path


def expand_config(launch: Launch, folder: Path, notices: list[str]) -> Launch:
    """Put the flags of a `--config` file in its place. As in vLLM, the command line wins."""
    if (path := config_path(launch, folder)) is None:
        return launch
    stored = config_launch(parse_yaml(read_text(Path(path)), path), Path(path), notices)
    args = {flag: value for flag, value in (stored.args | launch.args).items() if flag != "config"}
    return launch.but(model=launch.model or stored.model, args=args)


def _read(text: str, kind: str, reading: Reading) -> None:
    if kind == "markdown":
        for block in launch_blocks(text, reading):
            _read(block, kind_of(Path(), block), reading)
    elif kind == "systemd":
        read_systemd(text, reading)
    elif kind == "yaml":
        _read_yaml(text, reading)
    elif windows := re.search(r"^(\$[\w:]+ *=|@echo |[^#\n]* [`^] *$)", text, re.MULTILINE | re.IGNORECASE):
        line = text.count("\n", 0, windows.start()) + 1
        reading.refuse(
            line, "this is PowerShell or a batch file. autotune runs in WSL2: give it the same command in bash."
        )
    else:
        given = reading.variables
        positions = range(1, max((int(name) for name in given if name.isdecimal()), default=0) + 1)
        parameters = [given[n] if n in given else reading.unset(1, n) for n in map(str, positions)]
        # A command copied from a terminal keeps its prompt.
        script = re.sub(r"\A(\s*)\$ ", r"\1", text)
        read_script(script, parameters, Scope(line=1), reading, str(reading.path.absolute()), line=0)


def _read_inner_script(text: str, parameters: Sequence[str], scope: Scope, reading: Reading, path: str) -> None:
    """Read the shell text that a command holds, as in `bash -c`, or a script that it runs."""
    script = reading.known(text) if "vllm" in text else text.replace("\0", "")
    read_script(script, parameters, scope, reading, path, scope.line)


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
    with laid_out(reading):
        if isinstance(first.get("services"), dict) or isinstance(first.get("include"), list):
            read_compose(first, text, reading)
        elif "apiVersion" in first and not first.keys() & {"containers", "image"}:
            read_kubernetes(documents, text, reading)
        elif read_template := template_reader(first):
            read_template(first, text, reading)
        elif misplaced := [key for key in _NESTED_KEYS if key in first]:
            reading.refuse(line_of(text, misplaced[-1] + ":"), _LOST_INDENTATION)
        else:
            check_is_config(first, text, reading)
            reading.found.append(Found(config_launch(documents, reading.path, reading.notices), line=1))


def _choose(reading: Reading, service: str | None) -> Found:
    # The same command twice, as in a retry, is one server.
    found = list({(item.name, item.launch.model_dump_json()): item for item in reversed(reading.found)}.values())[::-1]
    if not service and reading.default_service in [item.name for item in found]:
        service = reading.default_service
    chosen = [item for item in reading.found if not service or service in (item.name, str(item.line))]
    if len({item.launch.model_dump_json() for item in chosen}) == 1:
        return chosen[0]
    if len({(item.name, item.line) for item in chosen}) == 1:
        reading.refuse(chosen[0].line, f"a loop sets other values each time, or a function does. Keep one. {_WAY_OUT}")
    listing = "; ".join(f"--service {item.name or item.line} (line {item.line}, {item.launch.model})" for item in found)
    problem = f"has no single server {service!r}" if service else f"starts {len(found)} servers"
    raise InputError(f"{reading.path} {problem}. Choose one: {listing}.")
