"""Handing out GPUs to trials, so that no two servers share one."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from autotune.execution.bench import Bench
from autotune.hardware.gpus import Gpu

FAULTS_BEFORE_SETTING_ASIDE = 3


@dataclass(eq=False)
class Seat:
    """One GPU, or the CPU, and the bench that can use it."""

    bench: Bench
    gpu: Gpu | None = None
    node: str = ""
    distances: dict[int, int] = field(default_factory=dict)
    """To the node's other GPUs, by index; lower is better connected."""
    reachable: Callable[[], bool] = lambda: True
    busy: bool = False
    faults: int = 0
    """In a row."""

    def __str__(self) -> str:
        return (f"GPU {self.gpu.index}" if self.gpu else "CPU") + (f" on node {self.node[:6]}" if self.node else "")


@dataclass(frozen=True)
class Lease:
    seats: tuple[Seat, ...]

    @property
    def bench(self) -> Bench:
        return self.seats[0].bench

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(seat.gpu for seat in self.seats if seat.gpu)

    def __str__(self) -> str:
        return ", ".join(map(str, self.seats))


class Pool:
    """Not thread-safe: the study's loop alone calls it."""

    def __init__(
        self, seats: Sequence[Seat], parallel: bool = False, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.seats, self.parallel, self.clock = list(seats), parallel, clock
        self.benches = list({id(seat.bench): seat.bench for seat in seats}.values())

    def widest(self, free_only: bool = False) -> int:
        """The most GPUs that one node can give."""
        nodes = Counter(seat.node for seat in self.seats if not (free_only and seat.busy))
        return max(nodes.values(), default=0)

    def only_suspects_free(self, width: int) -> bool:
        """Whether a lease of this width could be had now, but only with a seat whose last boot met a fault."""
        sound = Counter(seat.node for seat in self.seats if not (seat.busy or seat.faults))
        return max(sound.values(), default=0) < width <= self.widest(free_only=True)

    def lease(self, width: int, prefer: Lease | None = None) -> Lease | None:
        free = [seat for seat in self.seats if not seat.busy]
        if prefer and len(prefer.seats) >= width and all(seat in free for seat in prefer.seats):
            free = list(prefer.seats)
        nodes = [[seat for seat in free if seat.node == node] for node in dict.fromkeys(seat.node for seat in free)]
        # The fullest node that fits leaves the emptier ones to wide trials.
        groups = (group for node in sorted(nodes, key=len) for group in itertools.combinations(node, width))
        if (seats := min(groups, key=_cost, default=None)) is None:
            return None
        for seat in seats:
            seat.busy = True
        return Lease(seats)

    def release(self, lease: Lease, machine_fault: bool = False) -> list[Seat]:
        """Returns the seats that are now set aside: they fail too often, or their node is lost."""
        for seat in lease.seats:
            seat.busy, seat.faults = False, seat.faults + 1 if machine_fault else 0
        # Every node is asked, since Ray gives one up only some seconds after its boots have failed.
        lost = {node for node, seat in {seat.node: seat for seat in self.seats}.items() if not seat.reachable()}
        failing = [seat for seat in self.seats if seat.node in lost or seat.faults >= FAULTS_BEFORE_SETTING_ASIDE]
        self.seats = [seat for seat in self.seats if seat not in failing]
        return failing

    def close(self) -> None:
        for bench in self.benches:
            bench.close()


def _cost(seats: tuple[Seat, ...]) -> tuple[int, int]:
    pairs = itertools.combinations(seats, 2)
    distance = sum(one.distances.get(other.gpu.index, 0) for one, other in pairs if other.gpu)
    return sum(seat.faults for seat in seats), distance
