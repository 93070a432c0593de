"""The commands that read a stored study."""

import difflib
import os
from pathlib import Path

import click

from autotune.cli.screen import print_json, print_table, say, warn
from autotune.cli.summary_view import print_in_full, print_overview
from autotune.errors import InputError
from autotune.launch.backups import backups_of, keep_backup
from autotune.launch.rewrite import as_read
from autotune.launch.secrets import redact_source
from autotune.report import tables
from autotune.report.export import caution, chosen_trial, export, left_out, left_to_edit
from autotune.report.page import render_page
from autotune.report.result import Result
from autotune.report.source_export import SourceFile
from autotune.report.summary import summarize
from autotune.report.verdict_text import score_text
from autotune.search.history import Trial
from autotune.search.space import describe_settings
from autotune.study.storage.database import DATABASE
from autotune.study.storage.folder import belongs_to_study
from autotune.study.storage.store import Store
from autotune.sweep.overview import Overview
from autotune.sweep.page import render_overview
from autotune.sweep.record import RECORD, check_is_no_sweep, is_folder_of_studies
from autotune.writing import check_output, write_output

_TRIALS_SHOWN = 40


def show_study(path: Path, as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise InputError("--json and --csv are two forms of one answer. Give one.")
    if is_folder_of_studies(path):
        return _show_folder(Overview(path), as_json, as_csv)
    result, folder = _open(path)
    if as_json:
        return print_json(tables.as_json(result, folder))
    if as_csv:
        return click.echo(tables.as_csv(tables.as_frame(result)), nl=False)
    trials = result.history.trials
    shown = [
        t for t in trials if t.number in result.confirmed or t.number >= len(trials) - _TRIALS_SHOWN or not t.number
    ]
    print_table([("trial", "score", "status", "changes"), *(_trial_row(result, t) for t in shown)], right=(0, 1))
    if len(shown) < len(trials):
        say(f"  {len(trials) - len(shown)} earlier trials are not shown; --csv has them all.")
    return print_in_full(summarize(result, folder))


def export_trial(path: Path, form: str, number: int | None, output: Path | None, force: bool) -> None:
    check_is_no_sweep(path, "Run the command that `autotune show` gives for it")
    result, folder = _open(path)
    trial, source = chosen_trial(result, number), result.state.definition.source
    if output:
        _check_output(output, folder, "" if force else source)
    if form == "source":
        text, warnings, needs_backup = _as_source(result, trial, restores=number == 0)
    else:
        text, warnings, needs_backup = export(result, trial, form), [left_out(result, trial, form)], True
    # Going back to the user's own launch needs no proof.
    rolls_back = number == 0 and not (trial.settings or trial.failure)
    for warning in filter(None, [caution(result, trial) * (not rolls_back), *warnings]):
        warn(f"Warning: {warning}")
    if output is None:
        return click.echo(text.encode(), nl=False)
    if needs_backup and _is_same(output, source) and output.read_bytes() != text.encode():
        warn(f"Your file as it was is kept as {keep_backup(output)}.")
    like = Path(source) if form == "source" else None
    return write_output(output, text, 0o777 if text.startswith("#!") else 0o666, like)


def write_report(path: Path, output: Path | None) -> None:
    if is_folder_of_studies(path):
        folder, source, page = path, "", render_overview(Overview(path))
    else:
        result, folder = _open(path)
        source, page = result.state.definition.source, render_page(result, folder)
    _check_output(output := output or folder / "report.html", folder, source)
    write_output(output, page)
    say(f"Wrote {output}")


def _show_folder(overview: Overview, as_json: bool, as_csv: bool) -> None:
    if as_json:
        print_json(overview.as_json())
    elif as_csv:
        click.echo(tables.as_csv(overview.as_frame()), nl=False)
    else:
        print_overview(overview)


def _as_source(result: Result, trial: Trial, restores: bool) -> tuple[str, list[str], bool]:
    """The text, warnings, and whether the present file holds anything that no backup has. It prints the diff."""
    file = SourceFile(result)
    text, launch = file.untuned if restores else file.tuned(trial), result.state.definition.read_source()
    before, after = (redact_source(as_read(side), launch).splitlines() for side in (file.present, text))
    diff = difflib.unified_diff(before, after, str(file.path), "rolled back" if restores else "tuned", lineterm="", n=1)
    warn("\n".join(diff) or "Nothing changes.")
    edits, on_top = ", ".join(file.edits()), ", ".join(file.changes(trial) if restores else ())
    warnings = [
        left_to_edit(result, trial),
        edits and f"Your edits since the study are kept, untried: {edits}.",
        on_top and f"This is your file as it was. Trial 0 ran with other values of {on_top}.",
    ]
    backed_up = any(backup.read_bytes() == file.untuned.encode() for backup in backups_of(file.path))
    return text, warnings, not backed_up


def _open(path: Path) -> tuple[Result, Path]:
    store = Store.open(path)
    assert store.folder
    return Result(store.load()), store.folder


def _check_output(output: Path, folder: Path, source: str) -> None:
    if belongs_to_study(output) or any(_is_same(output, folder / own) for own in (DATABASE, RECORD)):
        raise InputError(f"-o {output} is one of a study's own files. Choose another name.")
    if _is_same(output, source):
        raise InputError(f"-o {output} is your own launch file. Choose another name, or give `export` --force.")
    check_output(output)


def _is_same(one: Path, other: str | Path) -> bool:
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)


def _trial_row(result: Result, trial: Trial) -> tuple[str, ...]:
    score = "" if trial.score is None else score_text(result.objective, result.figures(trial).score)
    return (str(trial.number), score, result.standing(trial), describe_settings(trial.settings))
