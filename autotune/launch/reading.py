"""What the readers of launch files share: the state a command runs in, and values that cannot be known."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from autotune.errors import InputError
from autotune.files import read_text
from autotune.launch.launch import Container, Launch

# An unknown value travels inside strings as a marker, and is refused only if it reaches vLLM.
# Launch files hold no NUL, so a marker cannot be forged.
_MARKER = re.compile("\0(\\d+)\0")


@dataclass(frozen=True)
class Unknown:
    line: int
    why: str
    variable: str = ""
    """Set where the value is just a variable that the file leaves to the environment."""


@dataclass(frozen=True)
class Found:
    launch: Launch
    line: int
    name: str = ""


@dataclass
class Reading:
    path: Path
    variables: dict[str, str] = field(default_factory=dict)
    """The values of `--var`. They stand for the environment and the arguments that the file is run with."""
    texts: list[str] = field(default_factory=list)
    """The contents of the file and of those that it brings in."""
    found: list[Found] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    _unknowns: list[Unknown] = field(default_factory=list)

    def refuse(self, line: int, why: str) -> NoReturn:
        raise InputError(f"{self.path}, line {line}: {why}")

    def notice(self, line: int, text: str) -> None:
        if (notice := f"Line {line}: {text}") not in self.notices:
            self.notices.append(notice)

    def include(self, path: str | Path) -> str:
        self.texts.append(read_text(Path(path)))
        return self.texts[-1]

    def unknown(self, line: int, why: str) -> str:
        self._unknowns.append(Unknown(line, why))
        return f"\0{len(self._unknowns) - 1}\0"

    def unset(self, line: int, variable: str) -> str:
        self._unknowns.append(Unknown(line, f"${variable} is not set in the file", variable))
        return f"\0{len(self._unknowns) - 1}\0"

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
        if reading.unknowns_in(path + self.directory):
            return None
        found = self.container.host_path(path) if self.container else self.host_path(reading, path)
        return found if found and os.path.isfile(found) else None

    def host_path(self, reading: Reading, path: str) -> str:
        """Relative paths start where the file has changed to, or else beside it."""
        return os.path.normpath(os.path.join(reading.path.absolute().parent, self.directory, os.path.expanduser(path)))


def read_env_file(path: Path) -> dict[str, str]:
    """`NAME=value` lines, as docker, compose and systemd take them."""
    lines = re.findall(r"^\s*(?:export\s+)?([A-Za-z_]\w*)[ \t]*=[ \t]*(.*?)\s*$", read_text(path), re.MULTILINE)
    quoted = {name: re.fullmatch(r"""(["'])(.*)\1(\s+#.*)?""", value) for name, value in lines}
    return {name: match[2] if (match := quoted[name]) else re.sub(r"\s+#.*", "", value) for name, value in lines}


def line_of(text: str, *needles: object) -> int:
    """The line of the last needle, each looked for after the one before, outside comments."""
    lines, start = text.split("\n"), 0
    for needle in map(str, needles):
        hits = (n for n in range(start, len(lines)) if needle in lines[n] and not lines[n].lstrip().startswith("#"))
        start = next(hits, start)
    return start + 1
