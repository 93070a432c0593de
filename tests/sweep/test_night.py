"""How a sweep spends its time and ranks its cells, on a simulated host."""

from pathlib import Path

import pytest

from autotune.engine.causes import Cause, Failure
from autotune.execution.pool import Slot
from autotune.report.result import Result
from autotune.study.setup.definition import Allowance
from autotune.study.state import Progress, State
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher
from autotune.sweep import night as nights
from autotune.sweep.cell import Cell
from autotune.sweep.overview import Row, _cells, rank
from autotune.sweep.record import Entry, SweepRecord
from autotune.sweep.run import join_groups
from benchmarks.simulation.scenarios import SCENARIOS, pose
from benchmarks.simulation.world import World
from benchmarks.sweeps import CrowdedWorker, Host, HostLock, SimulatedTurns

EAGER = SCENARIOS["left on eager"]


class Sweep:
    """A sweep whose checkpoints take these multiples of the time, each named by its place in the list."""

    def __init__(self, slowness, divergences=(), gpus=1, tune="enforce-eager=true,false"):
        self.host, self.cells, self.workers = Host(), [], {}
        for number, slow in enumerate(slowness):
            scenario = EAGER._replace(model=EAGER.model._replace(read=slow, work=slow))
            definition, problem = pose(scenario, 0, tune=tune)
            state = State(definition, problem, Progress(allowance=Allowance()))
            self.cells.append(Cell(name := str(number), "", state, Store.create(None, state), {}, Watcher()))
            self.workers[name] = CrowdedWorker(World(scenario, 0), number, self.host, suffers=0.2, noise=0.01)
            self.workers[name].divergence = {2: divergences[number]} if divergences else {}
        self.host.slots = [Slot(self.workers["0"], problem.deployment.gpus[0]) for _ in range(gpus)]
        self.record = SweepRecord(entries=[Entry(name=cell.name, group="", model="") for cell in self.cells])

    def run(self, budget, step=nights.Night.find_the_best, count=None):
        """The ranked rows after one more run, of the first `count` cells."""
        cells = [Cell(cell.name, "", cell.state, cell.store, {}, Watcher()) for cell in self.cells[:count]]
        join_groups(cells)
        cells[0].state.sizing._lock = HostLock(self.host)
        step(night := nights.Night(cells, SimulatedTurns(self.host, self.workers), self.record, budget, lambda _: None))
        self.record = night.record
        rows = [Row(entry, Path(), Result(cell.state)) for entry, cell in zip(self.record.entries, cells, strict=False)]
        rank(rows, is_sweep=True)
        return rows


def ranked(slowness, budget, **options):
    rows = (sweep := Sweep(slowness, **options)).run(budget)
    assert sweep.host.now <= 1.1 * budget
    return rows


@pytest.mark.parametrize("gpus", [1, 4])
@pytest.mark.slow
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


def test_a_small_lead_that_was_not_confirmed_pays_for_no_divergence():
    rows = ranked([1, 0.995], 1200, divergences=[0, 0.03])
    assert [row.entry.name for row in rows] == ["0", "1"] and rows[1].against_best is None and rows[1].exports


def test_a_cell_that_is_added_waits_for_a_budget_that_has_room():
    sweep = Sweep([1, 1.1, 0.5])
    sweep.run(900, nights.Night.run, count=2)
    assert not sweep.run(900, nights.Night.run)[-1].result.history.boots
    assert sweep.run(7200, nights.Night.run)[0].entry.name == "2"


@pytest.mark.slow
def test_only_boots_that_alternated_count_after_a_larger_budget():
    sweep = Sweep([1, 1.02], gpus=2, tune=())
    sweep.run(2400, nights.Night.run)
    counted = [len(row.result.history.boots) - row.entry.ranked[1] for row in sweep.run(7200, nights.Night.run)]
    assert counted[0] == counted[1] > 0


def test_a_cell_whose_launch_has_failed_is_called_so_before_its_verdict():
    sweep = Sweep([1, 1])
    sweep.workers["1"].world.refusal = lambda _: Failure(cause=Cause.MODEL_ACCESS, evidence="The weights are cut off.")
    failed = sweep.run(7200)[1]
    assert failed.verdict is None and _cells(failed)[2] == "failed"
