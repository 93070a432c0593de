"""Handing out GPUs."""

from autotune.execution.pool import Pool, Slot
from benchmarks.simulation.scenarios import SCENARIOS, pose


def test_well_connected_gpus_are_preferred_and_a_failing_one_is_set_aside():
    gpus = pose(SCENARIOS["tight cache"]._replace(cards=4), 0)[1].deployment.gpus
    pool = Pool(
        [Slot(None, gpu, distances={other: (gpu.index ^ other).bit_length() for other in range(4)}) for gpu in gpus]
    )
    first = pool.lease(1)
    assert [gpu.index for gpu in pool.lease(2).gpus] == [2, 3] and pool.lease(2) is None
    assert [pool.release(first, machine_fault=True) for _ in range(3)] == [[], [], list(first.slots)]
    assert pool.availability().widest == 3


def test_a_node_that_is_given_up_only_after_its_boot_failed_is_set_aside():
    pool = Pool(slots := [Slot(None, node=node) for node in ("far", "far", "near")])
    far, near = pool.lease(2), pool.lease(1)
    assert pool.release(far, machine_fault=True) == []
    pool.lost_nodes = lambda: {"far"}
    assert pool.release(near) == slots[:2] and pool.slots == slots[2:]
