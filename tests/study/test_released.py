"""Studies as commit 2f05b08 stored them, on the fake server. `@FOLDER@` stands for the folder that they ran in."""

import contextlib
import json
import sqlite3
import sys

import pytest

import autotune
from autotune.study.storage.store import Store
from tests.rig import DATA, SMALL_LOAD

RELEASED = DATA / "released-2f05b08"
OPTIONS = ["model", *SMALL_LOAD, "--trials", "3"]
FLAGS = ["--enforce-eager", "--max-model-len", "2048"]


def restore(rig, name):
    folder = rig.folder / "studies/model-throughput-8fe485b9"
    folder.mkdir(parents=True)
    for path in (RELEASED / name).iterdir():
        text = path.read_text().replace("@FOLDER@", str(rig.folder)).replace("@PYTHON@", sys.executable)
        if path.suffix == ".sql":
            with contextlib.closing(sqlite3.connect(folder / "study.db")) as database:
                database.executescript(text)
        elif path.stem == "best":
            (folder / path.name).write_text(text)
    return folder


def keys_of(value, prefix=""):
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in {prefix + name, *keys_of(item, f"{prefix}{name}.")}}
    return {key for item in value for key in keys_of(item, prefix)} if isinstance(value, list) else set()


def test_a_finished_study_opens_whole_and_its_command_finds_it(rig):
    folder, then = restore(rig, "finished"), json.loads((RELEASED / "finished/show.json").read_text())
    files = {path: path.read_bytes() for path in folder.iterdir()}
    now = json.loads(rig.call("show", folder, "--json").stdout)
    assert keys_of(then) <= keys_of(now) and now["verdict"] == "proved"
    assert now["gain"] == now["gain"] | then["gain"] and now["best"]["number"] == then["best"]["number"]
    for ours, theirs in zip(now["trials"], then["trials"], strict=True):
        assert all(ours[key] == theirs[key] for key in ("status", "settings", "changes", "score", "confirmed"))
    study = autotune.open_study(folder)
    assert (study.best.trial, study.best.args, study.best.env) == (1, {"max-model-len": 2048}, {})
    assert len(study.optuna.trials) == len(study.trials) == 3 and study.folder == folder

    assert "has finished" in rig.call("run", *OPTIONS, "--", *FLAGS[1:], FLAGS[0]).stdout and not rig.boots()
    assert {path: path.read_bytes() for path in files} == files


@pytest.mark.parametrize("command", ["resume", "run"])
@pytest.mark.slow
def test_an_unfinished_study_goes_on(rig, command):
    folder = restore(rig, "unfinished")
    first = autotune.open_study(folder).trials.score[0]
    rig.call(*(["resume", folder] if command == "resume" else ["run", *OPTIONS, "--", *FLAGS]))
    study = autotune.open_study(folder)
    assert len(study.trials) == 3 and study.optuna.trials[0].value == pytest.approx(first)
    assert study.best and list(folder.parent.iterdir()) == [folder]
    assert Store.open(folder).optuna.user_attrs["format"] == 2


def test_migration_keeps_every_record_and_makes_numbers_numeric(rig):
    folder = restore(rig, "finished")
    before, shown = autotune.open_study(folder).optuna.trials, rig.call("show", folder, "--json").stdout
    (folder / f".study.db.draft-{2**22 + 1}-1").write_text("left by a migration that was killed")
    stored = Store.find(folder, to_write=True).optuna
    assert rig.call("show", folder, "--json").stdout == shown and not list(folder.glob("*draft*"))
    assert all(type(trial.params["max-num-seqs"]) is int and trial.duration.total_seconds() for trial in stored.trials)
    after = autotune.open_study(folder).optuna.trials
    assert [(t.number, t.params, t.value) for t in after] == [(t.number, t.params, t.value) for t in before]
    assert after[0].params["max-num-seqs"] == 256
