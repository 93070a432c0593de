"""How a sweep spends its time and ranks its cells, on a simulated host."""

from pathlib import Path

import pytest

from autotune.execution.pool import Slot
from autotune.report.result import Result
from autotune.study.setup.definition import Allowance
from autotune.study.state import Progress, State
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher
from autotune.sweep import night as nights
from autotune.sweep.cell import Cell
from autotune.sweep.overview import Row, rank
from autotune.sweep.record import Entry, SweepRecord
from autotune.sweep.run import join_groups
from benchmarks.simulation.scenarios import SCENARIOS, pose
from benchmarks.simulation.world import World
from benchmarks.sweeps import CrowdedWorker, Host, HostLock, SimulatedTurns

EAGER = SCENARIOS["left on eager"]


def ranked(slowness, budget, divergences=(), gpus=1):
    """The rows of a sweep whose checkpoints take these multiples of the time, each by its place in the list."""
    host, cells, workers = Host(), [], {}
    for number, slow in enumerate(slowness):
        scenario = EAGER._replace(model=EAGER.model._replace(read=slow, work=slow))
        definition, problem = pose(scenario, 0, tune="enforce-eager=true,false")
        state = State(definition, problem, Progress(allowance=Allowance()))
        cells.append(Cell(name := str(number), "", state, Store.create(None, state), {}, Watcher()))
        workers[name] = CrowdedWorker(World(scenario, 0), number, host, suffers=0.2, noise=0.01)
        workers[name].divergence = {2: divergences[number]} if divergences else {}
    host.slots = [Slot(workers["0"], problem.deployment.gpus[0]) for _ in range(gpus)]
    join_groups(cells)
    cells[0].state.sizing._lock = HostLock(host)
    record = SweepRecord(entries=[Entry(name=cell.name, group="", model="") for cell in cells])
    (night := nights.Night(cells, SimulatedTurns(host, workers), record, budget, lambda _: None)).find_the_best()
    rows = [Row(entry, Path(), Result(cell.state)) for entry, cell in zip(night.record.entries, cells, strict=True)]
    rank(rows, is_sweep=True)
    assert host.now <= 1.1 * budget
    return rows


@pytest.mark.parametrize("gpus", [1, 4])
def test_a_cell_that_cannot_win_gets_no_confirmation_before_the_ranking(gpus):
    rows = ranked([30, 1, 1.01], 7200, gpus=gpus)
    assert rows[2].entry.name == "0" and rows[1].against_best.ratio < 1 < rows[1].against_best.high
    assert rows[0].verdict == "proved" and rows[2].verdict is None
    assert not any(
        boot.crowd for boot in rows[0].result.history.boots.values() if boot.number >= rows[0].entry.ranked[1]
    )


@pytest.mark.parametrize(("slowness", "first"), [(0.995, "0"), (0.5, "1")])
def test_a_checkpoint_that_diverges_comes_first_only_if_it_is_shown_to_be_faster(slowness, first):
    rows = ranked([1, slowness], 7200, divergences=[0, 0.03])
    assert rows[0].entry.name == first and max(row.kl for row in rows) == pytest.approx(0.03, rel=0.2)


def test_a_cell_whose_share_was_too_small_for_its_finalist_is_checked_before_any_ranking(monkeypatch):
    monkeypatch.setattr(nights, "_VERDICTS_END", 0.12)
    monkeypatch.setattr(nights.Night, "_finishing", lambda *_: lambda cell, pool: cell.finish(pool, 1, False))
    assert all(row.result.best.settings == {"enforce-eager": False} for row in ranked([1, 1], 14_400))
