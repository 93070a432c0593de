"""Terminal output. Nothing is read as markup, since names and log lines may hold anything."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import click

_LONGEST_AMONG_NUMBERS, _LEAST_ROOM = 24, 16


def inert(text: str) -> str:
    """The text with spaces in place of the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", " ", text)


def say(text: str = "", bold: bool = False) -> None:
    click.secho(wrapped(text), bold=bold or None)


def warn(text: str) -> None:
    click.echo(wrapped(text, sys.stderr), file=sys.stderr)


def wrapped(text: str, stream: TextIO | None = None, indent: int = 0) -> str:
    """The text wrapped at spaces to the terminal's width, since the terminal itself would break words.

    A line that starts with a space, such as a command or a line of a diff, stays whole, so that it can be copied.
    """
    if not (stream or sys.stdout).isatty():
        return inert(text)
    lines = inert(text).split("\n")
    return "\n".join(line if line[:1] in " +-" else _filled(line, _width(), indent) for line in lines)


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def print_table(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    for line in table_lines(rows, right):
        click.echo(line)


def table_lines(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """A table whose columns in `right` are right-aligned. A long value there, such as JSON, becomes a footnote.

    In a terminal the last column wraps. Where it has too little room for that, it goes on a line of its own.
    """
    notes: dict[str, str] = {}

    def fitted(column: int, cell: str) -> str:
        too_long = column in right and len(cell) > _LONGEST_AMONG_NUMBERS
        return notes.setdefault(cell, f"[{len(notes) + 1}]") if too_long else cell

    rows = [[fitted(column, inert(cell)) for column, cell in enumerate(row)] for row in rows]
    widths, lines = [max(map(len, column)) for column in zip(*rows, strict=True)], []
    for row in rows:
        *cells, last = (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row))
        lines += _hanging("  " + "".join(f"{cell}  " for cell in cells), last.rstrip())
    return lines + [line for cell, mark in notes.items() for line in _hanging(f"  {mark} ", cell)]


def _hanging(start: str, text: str) -> list[str]:
    room = _width() - len(start)
    if len(text) <= room or not sys.stdout.isatty():
        return [(start + text).rstrip()]
    if room < max([_LEAST_ROOM, *map(len, text.split())]):
        return "\n".join(filter(None, (_filled(part, _width(), 4) for part in (start, f"    {text}")))).split("\n")
    first, *more = _filled(text, room).split("\n")
    return [start + first, *(" " * len(start) + line for line in more)]


def _filled(text: str, width: int, indent: int = 0) -> str:
    return textwrap.fill(text, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False)


def _width() -> int:
    return shutil.get_terminal_size().columns
