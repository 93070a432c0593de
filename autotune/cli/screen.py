"""Terminal output. Nothing is read as markup, since names and log lines may hold anything."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from autotune.report.summary import Summary

_LONGEST_AMONG_NUMBERS = 32


def inert(text: str) -> str:
    """The text with spaces in place of the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", " ", text)


def say(text: str = "", bold: bool = False) -> None:
    click.secho(inert(text), bold=bold or None)


def warn(text: str) -> None:
    click.echo(inert(text), file=sys.stderr)


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def print_table(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Print a table. Columns in `right` are right-aligned, and a long value there, such as JSON, becomes a footnote."""
    notes: dict[str, str] = {}

    def fitted(column: int, cell: str) -> str:
        too_long = column in right and len(cell) > _LONGEST_AMONG_NUMBERS
        return notes.setdefault(cell, f"[{len(notes) + 1}]") if too_long else cell

    rows = [[fitted(column, cell) for column, cell in enumerate(row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row))
        say("  " + "  ".join(cells).rstrip())
    for cell, mark in notes.items():
        say(f"  {mark} {cell}")


def print_summary(summary: "Summary") -> None:
    say()
    say(_wrapped(summary.headline), bold=True)
    if summary.verdict:
        say(_wrapped(summary.verdict))
    if summary.table:
        say()
        print_table(summary.table, right=(1, 2))
    for table, right in ((summary.kernels, (1,)), (summary.time, (1, 2))):
        if table:
            say()
            print_table(table, right)
    say()
    for remark in summary.remarks:
        say(_wrapped(remark))
    if summary.untried:
        say("Not tried:")
    for line in summary.untried:
        say(_wrapped(f"  {line}"))
    for warning in summary.warnings:
        say(_wrapped(f"Warning: {warning}"))
    for purpose, command in summary.commands:
        say()
        # On a line of its own and unbroken, to be copied.
        say(f"{purpose}:\n  {command}", bold=True)


def _wrapped(text: str) -> str:
    """The text wrapped at spaces to the terminal's width, since the terminal itself would break words."""
    if not sys.stdout.isatty():
        return text
    return textwrap.fill(text, shutil.get_terminal_size().columns, break_long_words=False, break_on_hyphens=False)
