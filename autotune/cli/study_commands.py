"""The commands that read a stored study."""

import difflib
import os
from pathlib import Path

import click

from autotune.cli.screen import print_json, print_summary, print_table, say, warn
from autotune.errors import InputError
from autotune.files import read_text
from autotune.launch.secrets import redact_source
from autotune.report import tables
from autotune.report.export import caution, chosen_trial, export, left_out, left_to_edit
from autotune.report.page import render_page
from autotune.report.result import Result
from autotune.report.source_export import edits_since
from autotune.report.summary import summarize
from autotune.report.verdict_text import score_text
from autotune.search.history import Trial
from autotune.search.space import describe_settings
from autotune.study.storage.database import DATABASE
from autotune.study.storage.folder import belongs_to_study
from autotune.study.storage.store import Store

_TRIALS_SHOWN = 40


def show_study(path: Path, as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise InputError("--json and --csv are two forms of one answer. Give one.")
    result, folder = _open(path)
    if as_json:
        return print_json(tables.as_json(result, folder))
    if as_csv:
        return click.echo(tables.as_csv(result), nl=False)
    trials = result.history.trials
    shown = [
        t for t in trials if t.number in result.confirmed or t.number >= len(trials) - _TRIALS_SHOWN or not t.number
    ]
    print_table([("trial", "score", "status", "changes"), *(_trial_row(result, t) for t in shown)], right=(0, 1))
    if len(shown) < len(trials):
        say(f"  {len(trials) - len(shown)} earlier trials are not shown; --csv has them all.")
    return print_summary(summarize(result, folder))


def export_trial(path: Path, form: str, number: int | None, output: Path | None, force: bool) -> None:
    result, folder = _open(path)
    trial, source = chosen_trial(result, number), result.state.definition.source
    if output:
        _check_output(output, folder, "" if force else source)
    text, warnings = export(result, trial, form), [caution(result, trial)]
    if form == "source":
        launch = result.state.definition.read_source()
        sides = (redact_source(side, launch).splitlines() for side in (read_text(Path(source)), text.lstrip("\ufeff")))
        diff = difflib.unified_diff(next(sides), next(sides), source, "tuned", lineterm="", n=1)
        warn("\n".join(diff) or "Nothing changes.")
        edits = ", ".join(edits_since(result.state))
        warnings += [left_to_edit(result, trial), edits and f"Your edits since the study are kept, untried: {edits}."]
    else:
        warnings.append(left_out(result, trial, form))
    for warning in filter(None, warnings):
        warn(f"Warning: {warning}")
    if output is None:
        return click.echo(text.encode(), nl=False)
    if form == "source":
        # The user's file may hold secrets, so its copy is no more open than it is.
        return _write(output, text, os.stat(source).st_mode, narrow=True)
    return _write(output, text, 0o777 if text.startswith("#!") else 0o666)


def write_report(path: Path, output: Path | None) -> None:
    result, folder = _open(path)
    if output:
        _check_output(output, folder, result.state.definition.source)
    _write(output := output or folder / "report.html", render_page(result, folder), 0o666)
    say(f"Wrote {output}")


def _open(path: Path) -> tuple[Result, Path]:
    store = Store.open(path)
    assert store.folder
    return Result(store.load()), store.folder


def _check_output(output: Path, folder: Path, source: str) -> None:
    def is_same(other: str | Path) -> bool:
        return os.path.exists(output) and os.path.exists(other) and os.path.samefile(output, other)

    if belongs_to_study(output) or is_same(folder / DATABASE):
        raise InputError(f"-o {output} is one of a study's own files. Choose another name.")
    if is_same(source):
        raise InputError(f"-o {output} is your own launch file. Choose another name, or give `export` --force.")


def _trial_row(result: Result, trial: Trial) -> tuple[str, ...]:
    score = "" if trial.score is None else score_text(result.objective, result.figures(trial).score)
    return (str(trial.number), score, result.standing(trial), describe_settings(trial.settings))


def _write(path: Path, text: str, mode: int, narrow: bool = False) -> None:
    """`mode` is for a new file. With `narrow`, one that exists loses any permission beyond it."""
    try:
        path.touch(mode & 0o777)
        if narrow and path.is_file():
            path.chmod(path.stat().st_mode & mode)
        path.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"-o {path} cannot be written: {error.strerror}.") from None
