"""Running a comparison, or going on with one that was interrupted."""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from autotune.comparison.booting import alternate
from autotune.comparison.setup import set_up
from autotune.comparison.sides import Pair, Side
from autotune.errors import InputError
from autotune.study.setup.gpu_locks import GpuLocks
from autotune.study.storage.database import DATABASE
from autotune.study.storage.folder import check_writable, only_driver
from autotune.study.storage.identity import fingerprint
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher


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
        alternate(pair, stores, pools, list(map(watcher_of, pair.to_boot)))
    return pair


def _key(pair: Pair) -> str:
    """It hashes all that the figures depend on, so that an upgrade never meets the figures from before it."""

    def of(side: Side) -> list[Any]:
        deployment = side.deployment
        cards = {(gpu.name, gpu.driver) for gpu in deployment.gpus}
        software = deployment.install.version, deployment.install.image_id, deployment.checkpoint.digest
        stored = side.speeds if side.stored else None
        return [fingerprint(side.state.definition), deployment.launch.env, side.settings, *cards, *software, stored]

    return hashlib.sha256(json.dumps([of(pair.a), of(pair.b)]).encode()).hexdigest()


def _open(side: Side, folder: Path, key: str) -> Store:
    """The side takes on what an earlier run of this comparison measured."""
    side.folder = folder / side.name.lower()
    if (store := Store.find(side.folder)) is None:
        store = Store.create(side.folder, side.state, key)
        store.put(calibration=side.state.calibration)
        return store
    if store.fingerprint != key:
        raise InputError(f"--out {folder} holds a comparison of other launches, or on another vLLM. Choose another.")
    allowance, side.state = side.state.progress.allowance, store.load()
    side.state.progress = side.state.progress.but(allowance=side.state.progress.allowance.updated(allowance))
    return Store.find(side.folder, to_write=True) or store
