"""The Ray actor: a local worker on whichever node Ray puts it."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from autotune.engine.install import Install
from autotune.errors import InputError
from autotune.execution.local import LocalWorker
from autotune.execution.probe import dry_run, probe_host
from autotune.execution.worker import OutOfTimeError, TrialFailedError
from autotune.hardware.gpus import Gpu, find_gpus, link_distance, list_gpus

_OF_THE_HOST: dict[str, Callable[..., Any]] = {"probe": probe_host, "dry_run": dry_run}


class Whereabouts(NamedTuple):
    node: str
    gpu: Gpu | None
    """Ray has reserved it for the actor."""
    distances: dict[int, int]


class WorkerActor:
    def __init__(self) -> None:
        raylet = os.getppid()
        threading.Thread(target=_exit_with_parent, args=[raylet], daemon=True).start()
        # Ray caps thread pools at the actor's CPU count. vLLM must get what the node itself was started with.
        node_env = psutil.Process(raylet).environ()
        for name in [name for name in os.environ if name.endswith("_THREADS") and name not in node_env]:
            del os.environ[name]
        self._worker: LocalWorker | None = None

    def whereabouts(self) -> Whereabouts:
        import ray

        present, ids = list_gpus(), ray.get_gpu_ids()
        gpu = find_gpus(str(ids[0]), present, "Ray's GPU")[0] if ids else None
        distances = {other.index: link_distance(gpu, other) for other in present if gpu and other != gpu}
        return Whereabouts(ray.get_runtime_context().get_node_id(), gpu, distances)

    def open(self, install: Install, secrets: dict[str, str], patience: float) -> None:
        self._worker = LocalWorker(install, secrets, patience)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker. An expected error is returned rather than raised, since Ray would wrap it."""
        try:
            return (_OF_THE_HOST.get(method) or getattr(self._worker, method))(*arguments)
        except (TrialFailedError, OutOfTimeError, InputError) as error:
            return error


def _exit_with_parent(parent: int) -> None:
    """End this process, and with it its servers, once its parent has ended.

    Ray's own check takes a dead raylet for alive until it is reaped, which in a container without an init is never.
    """
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
