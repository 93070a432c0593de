"""Studies as commit 2f05b08 stored them, on the fake server. `@FOLDER@` stands for the folder that they ran in."""

import contextlib
import json
import sqlite3
import sys
from pathlib import Path

import pytest

import autotune
from tests.rig import SMALL_LOAD

DATA = Path(__file__).parent / "data/released-2f05b08"
OPTIONS = ["model", *SMALL_LOAD, "--trials", "3"]
FLAGS = ["--enforce-eager", "--max-model-len", "2048"]


def restore(rig, name):
    folder = rig.folder / "studies/model-throughput-8fe485b9"
    folder.mkdir(parents=True)
    for path in (DATA / name).iterdir():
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
    folder, then = restore(rig, "finished"), json.loads((DATA / "finished/show.json").read_text())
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
def test_an_unfinished_study_goes_on(rig, command):
    folder = restore(rig, "unfinished")
    first = autotune.open_study(folder).trials.score[0]
    rig.call(*(["resume", folder] if command == "resume" else ["run", *OPTIONS, "--", *FLAGS]))
    study = autotune.open_study(folder)
    assert len(study.trials) == 3 and study.optuna.trials[0].value == pytest.approx(first)
    assert "enforce-eager" not in study.best.args and list(folder.parent.iterdir()) == [folder]
