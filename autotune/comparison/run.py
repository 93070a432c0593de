"""Running a comparison, or going on with one that was interrupted."""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from autotune.comparison.setup import set_up
from autotune.comparison.sides import Pair, Side
from autotune.comparison.verdict import judge
from autotune.errors import InputError
from autotune.execution.pool import Pool
from autotune.study.clock import Clock
from autotune.study.recorder import Recorder
from autotune.study.session import open_session
from autotune.study.setup.gpu_locks import GpuLocks
from autotune.study.stages.alternate import Entrant, alternate
from autotune.study.stages.booter import Booter
from autotune.study.storage.database import DATABASE
from autotune.study.storage.folder import check_writable, only_driver
from autotune.study.storage.identity import fingerprint
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher

_MOST_PAIRS = 40


def run_comparison(sources: Sequence[str], options: dict[str, Any], watcher_of: Callable[[Side], Watcher]) -> Pair:
    began = time.monotonic()
    check_writable(Path(options.get("out") or "studies").expanduser())
    with contextlib.ExitStack() as stack:
        locks = stack.enter_context(contextlib.closing(GpuLocks(f"the comparison of {' and '.join(sources)}")))
        pair, machines = set_up(sources, options, locks)
        key = _key(pair)
        folder = Path(options.get("out") or Path("studies", f"compare-{key[:8]}")).expanduser()
        if (folder / DATABASE).exists():
            raise InputError(f"--out {folder} holds a study. Choose another folder.")
        stores, pools = [], []
        for side, machine in zip(pair.to_boot, machines, strict=True):
            stack.enter_context(only_driver(folder / side.name.lower()))
            stores.append(_open(side, folder, key))
            # No two boots overlap, so one worker takes all the GPUs.
            pool = machine.open_pool(side.deployment.install, side.deployment.widest)
            pools.append(stack.enter_context(contextlib.closing(pool)))
            side.state.progress = side.state.progress.but(spent=side.state.progress.spent + time.monotonic() - began)
        confirm_pair(pair, stores, pools, list(map(watcher_of, pair.to_boot)))
    return pair


def confirm_pair(pair: Pair, stores: Sequence[Store], pools: Sequence[Pool], watchers: Sequence[Watcher]) -> None:
    """A study's confirm step on the two sides. Each side that is to boot has a store, a pool and a watcher."""
    clock = Clock(pools[0].clock, max(side.state.progress.spent for side in pair.to_boot))
    with contextlib.ExitStack() as stack:
        parts = zip(pair.to_boot, stores, pools, watchers, strict=True)
        sessions = [
            (side, stack.enter_context(open_session(side.state, store, pool, watcher, clock)))
            for side, store, pool, watcher in parts
        ]
        for side, session in sessions:
            if not (side.refusal or pair.b.refusal) and session.view.budget().left > 0:
                _share_calibration(pair, side, session.recorder)
                _first_boot(side, session.booter)

        def undecided() -> list[Entrant]:
            if judge(pair).clear or not all(side.boots for side, _ in sessions):
                return []
            return [Entrant(side.contender, session.booter) for side, session in sessions]

        alternate(undecided, _MOST_PAIRS)


def _first_boot(side: Side, booter: Booter) -> None:
    """Give a side its stressed boot. One that failed in an earlier run gets another, since it may have been mended."""
    calibration = side.state.calibration
    if side.trial is None:
        booter.boot_new(side.settings)
    elif side.failure or not side.boots or (calibration.side_a and calibration.has_deep_reference and not side.quality):
        booter.boot(side.trial, stress=True)


def _share_calibration(pair: Pair, side: Side, recorder: Recorder) -> None:
    """Give this side the requests that were sized first, and give B the answers of A to be measured against."""
    own, other = side.state.calibration, (pair.a if side is pair.b else pair.b).state.calibration
    if other.workload and not own.workload:
        recorder.calibrate(workload=other.workload, seconds=other.seconds)
    if side is pair.b:
        recorder.calibrate(reference=other.reference, checks_output=other.checks_output, side_a=pair.side_a)
    else:
        recorder.calibrate(common_context=pair.b.deployment.shape({}).length or None)


def _key(pair: Pair) -> str:
    """A hash of all that the figures depend on, so that an upgrade never meets the figures from before it."""

    def of(side: Side) -> list[Any]:
        deployment = side.deployment
        cards = {(gpu.name, gpu.driver) for gpu in deployment.gpus}
        weights = deployment.checkpoint.digest, deployment.checkpoint.commit or deployment.checkpoint.weights
        software = deployment.install.version, deployment.install.image_id, *weights
        stored = [m.seconds for boot in side.boots for m in boot.measurements] if side.stored else None
        return [fingerprint(side.state.definition), deployment.launch.env, side.settings, *cards, *software, stored]

    return hashlib.sha256(json.dumps([of(pair.a), of(pair.b)]).encode()).hexdigest()


def _open(side: Side, folder: Path, key: str) -> Store:
    """Open a side's store, and load what an earlier run of this comparison measured."""
    side.folder = folder / side.name.lower()
    if (store := Store.find(side.folder)) is None:
        store = Store.create(side.folder, side.state, key)
        store.put(calibration=side.state.calibration)
        return store
    if store.fingerprint != key:
        raise InputError(f"--out {folder} holds a comparison of other launches, weights or vLLM. Choose another.")
    allowance, side.state = side.state.progress.allowance, store.load()
    side.state.progress = side.state.progress.but(allowance=side.state.progress.allowance.updated(allowance))
    return Store.find(side.folder, to_write=True) or store
