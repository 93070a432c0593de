"""Studies as released commits stored them, on the fake server. `@FOLDER@` stands for the folder that they ran in."""

import contextlib
import json
import sqlite3
import sys
from pathlib import Path

import pytest

import autotune
from autotune.report.best_files import write_best
from autotune.report.result import Result
from autotune.report.tables import as_json
from autotune.study.storage.formats import FORMAT
from autotune.study.storage.store import Store
from benchmarks.file_faults import call_with_fault
from benchmarks.simulation.worker import resume_simulated
from tests.rig import DATA, SMALL_LOAD
from tests.study.test_verdict import ScriptedBench

OPTIONS = ["model", *SMALL_LOAD, "--trials", "3"]
FLAGS = ["--enforce-eager", "--max-model-len", "2048"]
each_release = pytest.mark.parametrize("release", ["2f05b08", "e95e156"])


def restore(rig, name, release="2f05b08"):
    folder = rig.folder / "studies/model-throughput-8fe485b9"
    folder.mkdir(parents=True)
    for path in (DATA / f"released-{release}" / name).iterdir():
        text = path.read_text().replace("@FOLDER@", str(rig.folder)).replace("@PYTHON@", sys.executable)
        if path.suffix == ".sql":
            with contextlib.closing(sqlite3.connect(folder / "study.db")) as database:
                database.executescript(text)
        elif path.stem == "best":
            (folder / path.name).write_text(text)
    return folder


def shown_then(name, release):
    return json.loads((DATA / f"released-{release}" / name / "show.json").read_text())


def keys_of(value, prefix=""):
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in {prefix + name, *keys_of(item, f"{prefix}{name}.")}}
    return {key for item in value for key in keys_of(item, prefix)} if isinstance(value, list) else set()


@each_release
def test_a_finished_study_opens_whole_and_its_command_finds_it(rig, release):
    folder, then = restore(rig, "finished", release), shown_then("finished", release)
    files = {path: path.read_bytes() for path in folder.iterdir()}
    now = json.loads(rig.call("show", folder, "--json").stdout)
    assert keys_of(then) <= keys_of(now) and now["verdict"] == "proved"
    assert now["gain"] == now["gain"] | then["gain"] and now["best"]["number"] == then["best"]["number"]
    for ours, theirs in zip(now["trials"], then["trials"], strict=True):
        assert all(ours[key] == theirs[key] for key in ("status", "settings", "changes", "score", "confirmed"))
    study = autotune.open_study(folder)
    assert (study.best.trial, study.best.env) == (then["best"]["number"], {})
    assert study.best.args == {"max-model-len": 2048} | {k: v for k, v in then["best"]["changes"].items() if v}
    assert len(study.optuna.trials) == len(study.trials) == 3 and study.folder == folder

    assert "has finished" in rig.call("run", *OPTIONS, "--", *FLAGS[1:], FLAGS[0]).stdout and not rig.boots()
    assert {path: path.read_bytes() for path in files} == files


@pytest.mark.parametrize("command", ["resume", "run"])
@each_release
@pytest.mark.slow
def test_an_unfinished_study_goes_on(rig, command, release):
    folder = restore(rig, "unfinished", release)
    first = autotune.open_study(folder).trials.score[0]
    rig.call(*(["resume", folder] if command == "resume" else ["run", *OPTIONS, "--", *FLAGS]))
    study = autotune.open_study(folder)
    assert len(study.trials) >= 3 and study.optuna.trials[0].value == pytest.approx(first)
    assert study.best and list(folder.parent.iterdir()) == [folder]
    assert Store.open(folder).optuna.user_attrs["format"] == FORMAT


@each_release
def test_migration_keeps_every_record_and_makes_numbers_numeric(rig, release):
    folder = restore(rig, "finished", release)
    before, shown = autotune.open_study(folder).optuna.trials, rig.call("show", folder, "--json").stdout
    (folder / f".study.db.draft-{2**22 + 1}-1").write_text("left by a migration that was killed")
    stored = Store.find(folder, to_write=True).optuna
    assert rig.call("show", folder, "--json").stdout == shown and not list(folder.glob("*draft*"))
    assert all(type(trial.params["max-num-seqs"]) is int and trial.duration.total_seconds() for trial in stored.trials)
    after = autotune.open_study(folder).optuna.trials
    assert [(t.number, t.params, t.value) for t in after] == [(t.number, t.params, t.value) for t in before]
    assert after[0].params["max-num-seqs"] == 256


@each_release
@pytest.mark.slow
def test_a_finished_study_searches_on(rig, release):
    folder = restore(rig, "finished", release)
    rig.call("resume", folder, "--trials", "5")
    study = autotune.open_study(folder)
    assert len(study.trials) >= 5 and "enforce-eager" not in study.best.args


@each_release
@pytest.mark.parametrize("fault", ["kill", "torn", "full"])
@pytest.mark.slow
def test_a_fault_during_the_migration_loses_nothing(rig, release, fault):
    folder = restore(rig, "finished", release)
    shown, stored, marker = (
        rig.call("show", folder, "--json").stdout,
        (folder / "study.db").read_bytes(),
        rig.folder / "x",
    )
    for step in range(20):
        call_with_fault((fault, step, 5000, marker), ["resume", folder, "--trials", "4"], rig.folder, rig.env)
        marker.rmdir()
        if (folder / "study.db").read_bytes() != stored:
            break
        assert rig.call("show", folder, "--json").stdout == shown
    now, then = json.loads(rig.call("show", folder, "--json").stdout), json.loads(shown)
    assert step > 1 and (now["trials"][:3], now["gain"]) == (then["trials"], then["gain"])


def test_an_unsure_verdict_of_format_2_is_settled(rig):
    folder, then = restore(rig, "unsure", "e95e156"), shown_then("unsure", "e95e156")
    state = Store.open(folder).load()
    now = as_json(Result(state), Path("study"))
    assert all(now[key] == then[key] for key in ("verdict", "settling_budget", "finished"))
    assert now["gain"] == now["gain"] | then["gain"] and now["best"] == now["best"] | then["best"]
    resume_simulated(state, ScriptedBench(1.3), state.progress.verdict.settling_budget)
    assert state.progress.verdict.status == "proved" and len(state.history.trials) == len(then["trials"])
    assert not write_best(Result(state), folder) and "marlin" in (folder / "best.yaml").read_text()
