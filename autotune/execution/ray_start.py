"""Starting, joining and leaving Ray, without its defaults, which reach for the network."""

import contextlib
import functools
import logging
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from unittest import mock

from autotune.errors import InputError, StudyError
from autotune.hardware.gpus import Gpu

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would ship the working directory to each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_NUM_THREADS_ENV_VARS": "",
}
# Despite its name this works on Linux. Without it Ray finds its address by connecting to a public one,
# and listens on every interface. It is read when Ray is imported.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_until_shutdown = contextlib.ExitStack()


def start_local(gpus: Sequence[Gpu]) -> None:
    os.environ.update(_ALWAYS | _LOOPBACK_ONLY)
    import ray
    from ray._private import node, ray_constants, services

    if ray.is_initialized() or ray_constants.ENABLE_RAY_CLUSTER:
        raise InputError(
            "Ray was already imported in this process, so it cannot be kept to loopback. "
            "Run the study before importing Ray, or name your cluster with --ray-address."
        )
    in_group = functools.partial(services.ConsolePopen, process_group=_start_keeper())
    # Even with the dashboard and usage reports off, the API server asks cloud metadata addresses where it is.
    with (
        mock.patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
        mock.patch.object(services, "ConsolePopen", in_group),
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=",".join(str(gpu.index) for gpu in gpus)),
        _own_signals(),
        _as_study_error(),
    ):
        ray.init(
            address="local",
            num_gpus=len(gpus),
            num_cpus=0,
            include_dashboard=False,
            object_store_memory=80 * 2**20,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )


def join(address: str) -> None:
    os.environ.update(_ALWAYS | (_LOOPBACK_ONLY if address.startswith(("127.", "localhost")) else {}))
    import ray

    try:
        with _own_signals():
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR, ignore_reinit_error=True)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(
            f"--ray-address {address}: cannot join it ({error}). Check `ray status` and the token."
        ) from None


def shutdown() -> None:
    import ray

    with _until_shutdown:
        ray.shutdown()


@contextlib.contextmanager
def _as_study_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises a bare Exception where one of its processes does not come up.
        raise StudyError(
            f"Ray, which spreads trials over the GPUs, did not start: {error} Check that the temporary folder has "
            "space, or give one --gpu."
        ) from None


def _start_keeper() -> int:
    """The id of a new process group, which is killed at `shutdown` or when this process ends in any way.

    Left to themselves, Ray's agents spend a minute trying to report the death of a cluster to that cluster.
    """
    keeper = subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0)
    _until_shutdown.callback(keeper.communicate, b"\n")
    return keeper.pid


@contextlib.contextmanager
def _own_signals() -> Iterator[None]:
    """Keep our SIGTERM handler. Ray would replace it with one that exits at once, both in Python and in native code."""
    handler, install = signal.getsignal(signal.SIGTERM), signal.signal
    try:
        with mock.patch(
            "signal.signal", lambda number, new: handler if number == signal.SIGTERM else install(number, new)
        ):
            yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
