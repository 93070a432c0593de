"""Lending a sweep's GPUs to its cells, and running their turns side by side."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace

from autotune.execution.pool import Lease, Pool, Slot
from autotune.sweep.cell import Cell


class CellPool(Pool):
    """Some of the sweep's slots, as one cell's pool. Their workers take up its vLLM when it leases them."""

    def __init__(self, whole: Pool, lease: Lease, cell: Cell) -> None:
        def crowd(node: str) -> int:
            others = (slot for slot in whole.slots if slot.busy and slot not in lease.slots)
            return sum(slot.node == node for slot in (*others, *(own for own in self.slots if own.busy))) - 1

        self._lent = {replace(s, busy=False, crowd=functools.partial(crowd, s.node)): s for s in lease.slots}
        super().__init__(list(self._lent), whole.parallel and len(lease.slots) > cell.width, whole.clock)
        self._whole, self._cell, self.threads = whole, cell, whole.threads

    def lease(self, width: int, prefer: Lease | None = None) -> Lease | None:
        if lease := super().lease(width, prefer):
            lease.worker.use(self._cell.state.problem.deployment.install, self._cell.secrets)
        return lease

    def lost_nodes(self) -> set[str]:
        return self._whole.lost_nodes()

    def give_back(self) -> list[Slot]:
        """Free the slots, and return those that the cell has set aside, which the sweep then goes without."""
        for own, slot in self._lent.items():
            slot.busy, slot.faults = False, own.faults
        failing = [slot for own, slot in self._lent.items() if own not in self.slots]
        self._whole.slots = [slot for slot in self._whole.slots if slot not in failing]
        return failing


class Turns:
    """The turns that are under way. With several GPUs each has a thread, while its servers run in Ray's workers."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.running: dict[Future[None], tuple[Cell, CellPool]] = {}

    def now(self) -> float:
        return self.pool.clock()

    def pool_for(self, cell: Cell, lease: Lease) -> CellPool:
        return CellPool(self.pool, lease, cell)

    def start(self, cell: Cell, lease: Lease, turn: Callable[[Pool], None]) -> None:
        pool = self.pool_for(cell, lease)
        self.running[pool.threads.start(lambda: turn(pool))] = cell, pool

    def next_ended(self) -> Future[None]:
        return self.pool.threads.next_ended(self.running)

    def stop(self) -> None:
        """End every turn, and wait until each has stored what it had."""
        for worker in self.pool.workers:
            worker.cancel()
        for cell, _ in self.running.values():
            cell.state.stopped = True
        wait(self.running)
