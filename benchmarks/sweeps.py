"""Simulated sweeps of 12 cells on a host of 8 GPUs, where each busy GPU slows the others.

The cells are four checkpoints of one model on three releases of vLLM.
"""

import argparse
import copy
import heapq
import itertools
import json
import random
import threading
from concurrent.futures import Future
from pathlib import Path
from statistics import median

from autotune.execution.pool import Pool, Slot
from autotune.execution.worker import OutOfTimeError
from autotune.report.result import Result
from autotune.study.setup.definition import Allowance
from autotune.study.state import Progress, State
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher
from autotune.sweep.cell import Cell
from autotune.sweep.gpus import CellPool, Turns
from autotune.sweep.night import Night
from autotune.sweep.overview import Row, rank
from autotune.sweep.record import Entry, SweepRecord
from autotune.sweep.run import join_groups
from benchmarks.random_studies import best_gain, true_merit
from benchmarks.simulation import scenarios
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

GPU_HOURS = 24


class Host:
    """A clock for threads that run one at a time: whichever is due first goes next."""

    def __init__(self):
        self.now, self.gpu_seconds, self.slots = 0.0, 0.0, []
        self._due, self._order, self._paused = [], itertools.count(), threading.Semaphore(0)

    def sleep(self, seconds):
        if threading.current_thread() is threading.main_thread():
            self.now += seconds
        else:
            woken = self._wake_at(self.now + seconds)
            self._paused.release()
            woken.wait()

    def start(self, call):
        future, woken = Future(), self._wake_at(self.now)

        def run():
            woken.wait()
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            self._paused.release()

        threading.Thread(target=run, daemon=True).start()
        return future

    def next_ended(self, running):
        while not (ended := [future for future in running if future.done()]):
            self._step() if threading.current_thread() is threading.main_thread() else self.sleep(1)
        return ended[0]

    def _step(self):
        self.now, _, woken = heapq.heappop(self._due)
        woken.set()
        self._paused.acquire()

    def neighbours(self):
        return max(sum(slot.busy for slot in self.slots) - 1, 0)

    def _wake_at(self, time):
        heapq.heappush(self._due, (time, next(self._order), woken := threading.Event()))
        return woken


class HostLock:
    def __init__(self, host):
        self._host, self._held = host, False

    def __enter__(self):
        while self._held:
            self._host.sleep(1)
        self._held = True

    def __exit__(self, *_):
        self._held = False


class CrowdedWorker(SimulatedWorker):
    """Seven busy neighbours slow its loads by `suffers`, and its boots by a third."""

    def __init__(self, world, seed, host, suffers, noise):
        super().__init__(world, seed, boot_noise=noise)
        self._host, self._suffers = host, suffers

    def boot_seconds(self, config, ahead=False, cached=True):
        return super().boot_seconds(config, ahead, cached) * (1 + self._host.neighbours() / 21)

    def build_flashinfer(self, order):
        self.now = self._host.now
        return super().build_flashinfer(order)

    def on_another_gpu(self):
        """A worker that shares this one's compile cache, and has yet to import vLLM."""
        other = copy.copy(self)
        other._imported_with = None
        return other

    def measure(self, load):
        alone = self._luck
        self._luck *= 1 + self._suffers * self._host.neighbours() / 7
        try:
            return super().measure(load)
        finally:
            self._luck = alone

    def _spend(self, seconds, time_left=None):
        allowed = seconds if time_left is None else min(seconds, max(time_left, 0))
        self._host.gpu_seconds += allowed
        self._host.sleep(allowed)
        if allowed < seconds:
            raise OutOfTimeError


class SimulatedTurns(Turns):
    def __init__(self, host, workers):
        super().__init__(Pool(host.slots, len(host.slots) > 1, clock=lambda: host.now))
        self.pool.threads, self._workers = host, workers

    def pool_for(self, cell, lease):
        pool, worker = CellPool(self.pool, lease, cell), self._workers[cell.name]
        for place, slot in enumerate(pool.slots):
            slot.worker = worker.on_another_gpu() if place else worker
        return pool

    def stop(self):
        pass


def draw_cells(seed):
    """For each cell by name: its world, its definition, its problem, how much neighbours slow it, and its noise."""
    draw = random.Random(f"sweep-{seed}")
    model = draw.choice([scenarios.DENSE_8B, scenarios.DENSE_14B, scenarios.MOE_35B, scenarios.HYBRID_30B])
    card, users = draw.choice([scenarios.H100, scenarios.RTX_5090]), draw.choice([1, 16, 64, 128])
    flags = "--max-model-len 16384" + draw.choice(["", "", " --enforce-eager", " --max-num-seqs 16"])
    noise, cells = draw.uniform(0.01, 0.04), {}
    for checkpoint in range(4):
        own = model._replace(
            read=model.read * draw.lognormvariate(0, 0.25), work=model.work * draw.lognormvariate(0, 0.25)
        )
        scenario = scenarios.Scenario(card, 1, own, flags, (max(users, 2), 512, 128, users))
        for release in range(3):
            world, posed = World(scenario, f"{seed}-{release}"), scenarios.pose(scenario, seed)
            cells[f"checkpoint-{checkpoint}-vllm-{release}"] = world, *posed, draw.uniform(0.02, 0.2), noise
    return cells


def sweep(seed, gpus):
    """The sweep up to its answer: the rows with the best first, the worlds, and the seconds and GPU seconds."""
    host, cells, workers, drawn = Host(), [], {}, draw_cells(seed)
    for name, (world, definition, problem, suffers, noise) in drawn.items():
        state = State(definition, problem, Progress(allowance=Allowance()))
        cells.append(Cell(name, "", state, Store.create(None, state), {}, Watcher()))
        workers[name] = CrowdedWorker(world, f"{seed}-{name}", host, suffers, noise)
    host.slots = [Slot(workers[name], problem.deployment.gpus[0]) for _ in range(gpus)]
    join_groups(cells)
    cells[0].state.sizing._lock = HostLock(host)
    record = SweepRecord(entries=[Entry(name=name, group="", model=name) for name in drawn])
    night = Night(cells, SimulatedTurns(host, workers), record, GPU_HOURS * 3600 / gpus, lambda _: None)
    night.find_the_best()
    rows = [Row(entry, Path(), Result(cell.state)) for entry, cell in zip(night.record.entries, cells, strict=True)]
    rank(rows, is_sweep=True)
    worlds = {name: parts[0] for name, parts in drawn.items()}
    return rows, worlds, host.now, host.gpu_seconds


def equal_shares(seed):
    """The GPU seconds of the same cells as separate studies, each of which may take a twelfth of the time."""
    seconds = 0
    for name, (world, definition, problem, _, noise) in draw_cells(seed).items():
        worker = SimulatedWorker(world, f"{seed}-{name}", boot_noise=noise)
        simulate_study(definition, problem, worker, GPU_HOURS * 3600 / 12)
        seconds += worker.gpu_seconds
    return seconds


def run_one(seed, timed):
    rows, worlds, seconds, gpu_seconds = sweep(seed, 8)
    served = [(worlds[row.entry.name], row.result) for row in rows if row.result.reference]
    optimum = [best_gain(world, result.state, 1) for world, result in served]
    exported = [true_merit(world, result.state, result.best.settings) for world, result in served]
    proved = [
        merit > true_merit(world, result.state, result.reference.settings)
        for merit, (world, result) in zip(exported, served, strict=True)
        if result.verdict and result.verdict.status == "proved"
    ]
    row = {"seed": seed, "first": optimum[0] / max(optimum), "export": exported[0] / max(optimum)}
    row |= {"cells": len(rows), "false": proved.count(False), "minutes": seconds / 60}
    if timed:
        row |= {"sooner": sweep(seed, 1)[2] / seconds, "share": gpu_seconds / equal_shares(seed)}
    return row


def report(rows):
    timed = [row for row in rows if "sooner" in row]
    print(f"Simulated, {len(rows)} sweeps.")
    print(f"The best cell, or one within 3%, comes first in {sum(row['first'] >= 0.97 for row in rows)}.")
    print(f"Its export is within 3% of the best launch of any cell in {sum(row['export'] >= 0.97 for row in rows)}.")
    print(f"Falsely proved: {sum(row['false'] for row in rows)} of {sum(row['cells'] for row in rows)} cells.")
    print(f"Minutes to the answer: median {median(row['minutes'] for row in rows):.0f}.")
    if timed:
        print(f"In {len(timed)} of them, against one GPU: {median(row['sooner'] for row in timed):.1f}x as soon.")
        print(f"GPU time against equal shares: {median(row['share'] for row in timed):.2f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=100)
    parser.add_argument("--timed", type=int, default=10, help="so many also run on one GPU, and as equal shares")
    parser.add_argument("--first-seed", type=int, default=1000, help="the rules were developed on seeds below this")
    options, rows = parser.parse_args(), []
    for number in range(options.sweeps):
        rows.append(run_one(options.first_seed + number, number < options.timed))
        print(json.dumps(rows[-1]), flush=True)
    report(rows)


if __name__ == "__main__":
    main()
