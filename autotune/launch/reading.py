"""What the readers of launch files share: the state a command runs in, and values that cannot be known."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from autotune.errors import InputError
from autotune.files import read_text
from autotune.launch.launch import Container, Launch

_MOST_STEPS, _MOST_DEPTH = 40_000, 16
# An unknown value travels inside strings as a marker, and is refused only if it reaches vLLM.
# Launch files hold no NUL, so a marker cannot be forged.
_MARKER = re.compile("\0(\\d+)\0")


@dataclass(frozen=True)
class Unknown:
    line: int
    why: str
    variable: str = ""
    """The variable's name, if the value is just a variable that the file leaves to the environment."""
    demanded: bool = False
    """Whether the launch fails without that variable, as with `${NAME:?}`."""


@dataclass(frozen=True)
class Found:
    launch: Launch
    line: int
    name: str = ""


@dataclass
class Reading:
    path: Path
    read_script: Callable[[str, Sequence[str], "Scope", "Reading", str], None]
    """The reader of shell text, given its arguments and its `$0`."""
    read_compose: Callable[[Sequence[str], "Scope", "Reading"], None]
    """The reader of `docker compose`, given the words after that. Files of any kind may need this and `read_script`."""
    variables: dict[str, str] = field(default_factory=dict)
    """The values of `--var`. They stand for the environment and the arguments that the file is run with."""
    withheld: tuple[str, ...] = ()
    """The variables that are known to be withheld, whose values may therefore stay unknown."""
    texts: list[str] = field(default_factory=list)
    """The contents of the file and of those that it brings in."""
    found: list[Found] = field(default_factory=list)
    default_service: str | None = None
    """The name of the server that is meant unless `--service` says otherwise."""
    notices: list[str] = field(default_factory=list)
    written: set[str] = field(default_factory=set)
    """The files that a script writes as it runs."""
    _unknowns: list[Unknown] = field(default_factory=list)
    _markers: dict[Unknown, str] = field(default_factory=dict)
    _steps: float = 0
    _depth: int = 0

    def refuse(self, line: int, why: str) -> NoReturn:
        raise InputError(f"{self.path}, line {line}: {why}")

    def notice(self, line: int, text: str) -> None:
        self.spend(line, len(self.notices) / 100)
        if (notice := f"Line {line}: {text}") not in self.notices:
            self.notices.append(notice)

    def spend(self, line: int, steps: float) -> None:
        """Count the work done, so that no file can keep a reader busy for long."""
        self._steps += steps
        if self._steps > _MOST_STEPS:
            self.refuse(line, "the file takes too long to follow. Keep just the launch.")

    @contextlib.contextmanager
    def nested(self, line: int, path: Path | None = None) -> Iterator[None]:
        """Enter a call, shell or file, up to a limit of depth. `path` is the file being read until the block ends."""
        if self._depth > _MOST_DEPTH:
            self.refuse(line, "calls or files are nested too deeply here. Start vLLM directly.")
        outer, self.path, self._depth = self.path, path or self.path, self._depth + 1
        yield
        self.path, self._depth = outer, self._depth - 1

    def include(self, path: str | Path) -> str:
        """Read a further file and return its text."""
        if os.path.normpath(path) in self.written:
            raise InputError(f"{self.path} writes {path} as it runs, and the file is never run. Write the values out.")
        self.texts.append(read_text(Path(path)))
        self.spend(1, 10 + len(self.texts[-1]) / 20)
        return self.texts[-1]

    def unknown(self, line: int, why: str) -> str:
        return self._marker(Unknown(line, why))

    def unset(self, line: int, variable: str, demanded: bool = False) -> str:
        return self._marker(Unknown(line, f"${variable} is not set in the file", variable, demanded))

    def opaque(self, text: str) -> str:
        """A new unknown value with the same reason as the one in `text`, which no empty environment resolves."""
        first, *_ = self.unknowns_in(text) or [Unknown(1, "a value cannot be worked out")]
        return self.unknown(first.line, first.why)

    def _marker(self, unknown: Unknown) -> str:
        if unknown not in self._markers:
            self._markers[unknown] = f"\0{len(self._unknowns)}\0"
            self._unknowns.append(unknown)
        return self._markers[unknown]

    def unknowns_in(self, text: str) -> list[Unknown]:
        return [self._unknowns[int(number)] for number in _MARKER.findall(text)]

    def known(self, text: str) -> str:
        for unknown in self.unknowns_in(text):
            fix = f"Give it with --var {unknown.variable}=VALUE" if unknown.variable else "Write the value out"
            self.refuse(unknown.line, f"{unknown.why}, and the file is never run. {fix}.")
        return text

    def with_placeholders(self, text: str) -> str:
        """The text with the variables that autotune's own exports leave to the environment as `${NAME}`."""

        def placeholder(match: re.Match[str]) -> str:
            variable = self._unknowns[int(match[1])].variable
            return f"${{{variable}}}" if variable.startswith("SECRET_") else match[0]

        return _MARKER.sub(placeholder, text)

    def in_empty_environment(self, text: str, unset: str = "") -> str | None:
        """The text with unset variables as empty, or as `unset`; None if it depends on anything else."""
        return (
            _MARKER.sub(lambda _: unset, text) if all(unknown.variable for unknown in self.unknowns_in(text)) else None
        )


@dataclass(frozen=True)
class Scope:
    line: int
    env: dict[str, str] = field(default_factory=dict)
    directory: str = ""
    activate: str = ""
    """A virtual environment's script, or `conda:NAME`."""
    conda_root: str = ""
    container: Container | None = None
    name: str = ""
    not_carried: tuple[str, ...] = ()

    def file_on_host(self, reading: Reading, path: str) -> str | None:
        """Where a file that the command names is on this host. None if it is not there, or not known."""
        found = self.container.host_path(path) if self.container else self.host_path(reading, path)
        return found if found and os.path.isfile(found) else None

    def host_path(self, reading: Reading, path: str) -> str:
        """The absolute path on the host. A relative one starts in the script's working directory, or else beside it."""
        if "\0" in path or ("\0" in self.directory and not path.startswith(("/", "~"))):
            return self.directory + path
        return os.path.normpath(os.path.join(reading.path.absolute().parent, self.directory, os.path.expanduser(path)))


def read_env_file(path: str | Path, reading: Reading) -> dict[str, str]:
    """Read a file of `NAME=value` lines, as docker, compose and systemd take them."""
    lines = re.findall(r"^[ \t]*+(?:export +)?([A-Za-z_]\w*)[ \t]*=[ \t]*(.*\S)?", reading.include(path), re.MULTILINE)
    quoted = {name: re.fullmatch(r"""(["'])(.*)\1(\s+#.*)?""", value) for name, value in lines}
    return {name: match[2] if (match := quoted[name]) else re.split(r"\s#", value)[0].rstrip() for name, value in lines}


def line_of(text: str, *needles: object) -> int:
    """The line of the last needle, each looked for after the one before, outside comments."""
    lines, start = text.split("\n"), 0
    for needle in map(str, needles):
        hits = (n for n in range(start, len(lines)) if needle in lines[n] and not lines[n].lstrip().startswith("#"))
        start = next(hits, start)
    return start + 1


@contextlib.contextmanager
def laid_out(reading: Reading) -> Iterator[None]:
    """Refuse a YAML file if a part of it has another type than its format gives it, which readers rely on."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, StopIteration):
        raise InputError(
            f"{reading.path} has a part that is not laid out as its format asks. Check its indentation."
        ) from None
