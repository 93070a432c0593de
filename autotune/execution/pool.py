"""Handing out GPUs to trials, so that no two servers share one."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from autotune.execution.worker import Worker
from autotune.hardware.gpus import Gpu
from autotune.threads import Threads

FAULTS_BEFORE_SETTING_ASIDE = 3


@dataclass(eq=False)
class Slot:
    """One GPU, or the CPU, and the worker that can use it."""

    worker: Worker
    gpu: Gpu | None = None
    node: str = ""
    distances: dict[int, int] = field(default_factory=dict)
    """The link distance to each of the node's other GPUs, by index. Lower is better connected."""
    shows_node: bool = False
    busy: bool = False
    faults: int = 0
    """The number of its latest consecutive boots that met a fault of the machine."""
    crowd: Callable[[], int] = lambda: 0
    """In a sweep, a function that counts the other GPUs of its host that are at work."""

    def __str__(self) -> str:
        return (f"GPU {self.gpu.index}" if self.gpu else "CPU") + (
            f" on node {self.node[:6]}" if self.shows_node else ""
        )


@dataclass(frozen=True)
class Lease:
    slots: tuple[Slot, ...]

    @property
    def worker(self) -> Worker:
        return self.slots[0].worker

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(slot.gpu for slot in self.slots if slot.gpu)

    def __str__(self) -> str:
        return ", ".join(map(str, self.slots))


@dataclass(frozen=True)
class Availability:
    """The most GPUs that one node can give to a trial."""

    widest: int
    free: int
    free_and_sound: int
    """Like `free`, without the GPUs whose last boot met a fault."""
    parallel: bool


class Pool:
    """The slots of a study. It is not thread-safe: the study's loop alone calls it."""

    threads = Threads()

    def __init__(
        self, slots: Sequence[Slot], parallel: bool = False, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.slots, self.parallel, self.clock = list(slots), parallel, clock
        self.workers = list({id(slot.worker): slot.worker for slot in slots}.values())

    def availability(self) -> Availability:
        def most_on_one_node(slots: Iterable[Slot]) -> int:
            return max(Counter(slot.node for slot in slots).values(), default=0)

        free = [slot for slot in self.slots if not slot.busy]
        return Availability(
            widest=most_on_one_node(self.slots),
            free=most_on_one_node(free),
            free_and_sound=most_on_one_node(slot for slot in free if not slot.faults),
            parallel=self.parallel,
        )

    def lease(self, width: int, prefer: Lease | None = None) -> Lease | None:
        free = [slot for slot in self.slots if not slot.busy]
        if prefer and len(prefer.slots) >= width and all(slot in free for slot in prefer.slots):
            free = list(prefer.slots)
        nodes = [[slot for slot in free if slot.node == node] for node in dict.fromkeys(slot.node for slot in free)]
        # The fullest node that fits leaves the emptier ones to wide trials.
        groups = (group for node in sorted(nodes, key=len) for group in itertools.combinations(node, width))
        if (slots := min(groups, key=_cost, default=None)) is None:
            return None
        for slot in slots:
            slot.busy = True
        return Lease(slots)

    def release(self, lease: Lease, machine_fault: bool = False) -> list[Slot]:
        """Free the lease, and return the slots that are now set aside: they fail too often, or their node is lost."""
        for slot in lease.slots:
            slot.busy, slot.faults = False, slot.faults + 1 if machine_fault else 0
        # Every node is asked, since Ray gives one up only some seconds after its boots have failed.
        lost = self.lost_nodes()
        failing = [slot for slot in self.slots if slot.node in lost or slot.faults >= FAULTS_BEFORE_SETTING_ASIDE]
        self.slots = [slot for slot in self.slots if slot not in failing]
        return failing

    def lost_nodes(self) -> set[str]:
        return set()

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


def _cost(slots: tuple[Slot, ...]) -> tuple[int, int]:
    pairs = itertools.combinations(slots, 2)
    distance = sum(one.distances.get(other.gpu.index, 0) for one, other in pairs if other.gpu)
    return sum(slot.faults for slot in slots), distance
