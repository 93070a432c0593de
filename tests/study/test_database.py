"""An interrupt or another program's lock, in the middle of an access to study.db. On the simulated clock."""

import contextlib
import itertools
import random
import signal
import sqlite3

import pytest
from sqlalchemy import Engine, event

import autotune
from autotune.errors import InputError, StudyError
from autotune.execution.pool import Pool, Slot
from autotune.study.optimize import optimize
from autotune.study.storage.database import reading, writing
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher
from benchmarks.simulation.scenarios import DENSE_8B, H100, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

SCENARIO = Scenario(H100, 1, DENSE_8B, "--max-model-len 2048 --max-num-seqs 1", (16, 32, 16, 16))


def run_or_resume(folder):
    worker = SimulatedWorker(World(SCENARIO, 0), 0)
    if store := Store.find(folder, to_write=True):
        state = store.load()
        pool = Pool([Slot(worker, *state.problem.deployment.gpus)], clock=lambda: worker.now)
        return optimize(state, store, pool, Watcher())
    return simulate_study(*pose(SCENARIO, 0, tune={"max-num-seqs": [1, 4, 16]}), worker, 3600, folder=folder)


@contextlib.contextmanager
def signalled(number, statement):
    """The signal comes once that SQL statement has run, before its rows are fetched."""
    count, before = itertools.count(), signal.signal(number, signal.default_int_handler)

    def after_statement(*_):
        if next(count) == statement:
            signal.raise_signal(number)

    event.listen(Engine, "after_cursor_execute", after_statement)
    try:
        yield count
    finally:
        event.remove(Engine, "after_cursor_execute", after_statement)
        assert signal.signal(number, before) is signal.default_int_handler


def lock(folder):
    database = sqlite3.connect(folder / "study.db", timeout=0)
    database.execute("BEGIN EXCLUSIVE")
    return contextlib.closing(database)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.slow
def test_a_study_interrupted_in_a_query_stops_and_resumes(tmp_path, number):
    with signalled(number, None) as count:
        undisturbed = run_or_resume(tmp_path)
    for statement in random.Random(number).sample(range(next(count)), 4):
        (folder := tmp_path / str(statement)).mkdir()
        # The exception is kept, as a notebook keeps its last one.
        with signalled(number, statement), pytest.raises(KeyboardInterrupt) as _kept:
            run_or_resume(folder)
        with lock(folder):
            pass
        run_or_resume(folder)
        state = Store.open(folder).load()
        assert [t.settings for t in state.history.trials] == [t.settings for t in undisturbed.history.trials]
        assert state.best.settings == {"max-num-seqs": 16}


@pytest.mark.slow
def test_an_interrupted_reader_leaves_the_study_writable(tmp_path):
    run_or_resume(tmp_path)
    with signalled(signal.SIGINT, None) as count:
        assert autotune.open_study(tmp_path).optuna.trials
    for statement in range(next(count)):
        with signalled(signal.SIGINT, statement), pytest.raises(KeyboardInterrupt) as _kept:
            _ = autotune.open_study(tmp_path).optuna
        with lock(tmp_path):
            pass


@pytest.mark.parametrize(("access", "error"), [(reading, InputError), (writing, StudyError)])
def test_another_program_s_lock_is_named(tmp_path, access, error):
    with lock(tmp_path), pytest.raises(error, match=r"another program keeps study\.db locked"), access(tmp_path):
        lock(tmp_path)
