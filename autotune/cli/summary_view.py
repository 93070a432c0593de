"""A summary on the screen: the answer alone, which fits one screen, or all of it."""

import shlex
import shutil

import click

from autotune.cli.screen import inert, table_lines, wrapped
from autotune.report.summary import Summary, Table
from autotune.sweep.overview import Overview

_LEAST_HEIGHT = 24
Lines = list[str]


def print_brief(summary: Summary) -> None:
    """Print the answer. Warnings and the tables that matter are added as far as the screen has room."""
    answer, commands = _answer(summary), _commands(summary.commands)
    room = max(shutil.get_terminal_size().lines, _LEAST_HEIGHT) - len(answer) - len(commands) - 4
    extras, left_out = list[str](), list[str]()
    for warning in map(_warning, summary.warnings):
        if len(warning) <= room - len(extras) or not extras:
            extras += warning
        else:
            left_out = ["more warnings"]
    for table in (table for table in summary.tables if table.matters):
        if len(lines := _table(table._replace(note=""))) <= room - len(extras):
            extras += lines
        else:
            left_out.append(table.title.lower())
    more = f"To see {', '.join(left_out)}{' and ' * bool(left_out)}all figures"
    _print([*answer, *extras, "", *commands, *_commands([(more, summary.details)])])


def print_in_full(summary: Summary) -> None:
    lines = [*_answer(summary), *(line for table in summary.tables for line in _table(table)), ""]
    lines += (line for remark in summary.remarks for line in _text(remark))
    if summary.untried:
        lines += ["", _bold("Not tried"), *(line for each in summary.untried for line in table_lines([(each,)]))]
    lines += (line for warning in summary.warnings for line in _warning(warning))
    _print([*lines, *[""] * bool(summary.commands), *_commands(summary.commands)])


def print_overview(overview: Overview, after_run: bool = False) -> None:
    lines = [""] * after_run
    for sentence, command in overview.answers():
        lines += [*map(_bold, _text(sentence)), f"  {inert(command)}"]
    lines += [_bold(f"No study has a launch to export{' yet' * (not overview.finished)}.")] * (not overview.answers())
    lines += [*(line for table in overview.tables() for line in _table(table)), ""]
    lines += (line for remark in overview.remarks() for line in _text(remark))
    _print(lines + _commands([("To see it as a page", shlex.join(["autotune", "report", str(overview.folder)]))]))


def _answer(summary: Summary) -> Lines:
    lines = ["", *(_commands([("Run this", summary.command)]) if summary.command else ())]
    lines += [*map(_bold, _text(summary.headline)), *_text(summary.verdict)]
    lines += ["", *table_lines(summary.changes, right=(1, 2)), ""] * bool(summary.changes)
    return lines + [line for cost in summary.costs for line in _text(cost)]


def _table(table: Table) -> Lines:
    return ["", *map(_bold, _text(table.title)), *_text(table.note), *table_lines(table.rows, table.numbers)]


def _commands(commands: list[tuple[str, str]]) -> Lines:
    # Each is on a line of its own and unbroken, to be copied.
    return [line for purpose, command in commands for line in (*_text(f"{purpose}:"), _bold(f"  {inert(command)}"))]


def _warning(text: str) -> Lines:
    return _text(f"Warning: {text}")


def _text(text: str) -> Lines:
    return wrapped(text).splitlines()


def _bold(line: str) -> str:
    return click.style(line, bold=True)


def _print(lines: Lines) -> None:
    click.echo("\n".join(line for at, line in enumerate(lines) if line or not at or lines[at - 1]))
