"""Lists the GPU's kernels between two orders, which come as files in a folder that only the tuner can reach.

vLLM imports this in each worker, as its extension class. The first rank takes the order `profile-start` or
`profile-stop` by removing that file, and answers in one of the same name with `.json`. On `profile-kernels`, it
tells which kernels its layers have got.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

LONGEST_NAME = 400
CONTROL = Path(os.environ["AUTOTUNE_CONTROL"])
WAKE = signal.SIGRTMIN + 3
running: list[Any] = []


class GpuProfile:
    """An empty worker extension. Naming it makes vLLM import this module in each worker."""


def start() -> dict[str, Any]:
    import torch

    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    profile.start()
    running.append(profile)
    return {}


def stop() -> dict[str, Any]:
    """Stop the profiler and list the kernels in the order in which they ran. Overlapping time counts once."""
    import torch

    torch.cuda.synchronize()
    (profile := running.pop()).stop()
    names: dict[str, int] = {}
    ran = sorted(
        (event.start_ns(), event.duration_ns(), names.setdefault(event.name(), len(names)))
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
    )
    nanoseconds, busy_until = [], 0
    for began, duration, _ in ran:
        nanoseconds.append(max(began + duration - max(began, busy_until), 0))
        busy_until = max(busy_until, began + duration)
    return {
        "names": [name[:LONGEST_NAME] for name in names],
        "order": [name for _, _, name in ran],
        "nanoseconds": nanoseconds,
    }


def kernels() -> dict[str, Any]:
    worker = next(each for each in gc.get_objects() if issubclass(type(each), GpuProfile))
    return dict(importlib.import_module("autotune_layers").kernels_of(worker.get_model()))


def next_order() -> Path:
    asked = CONTROL / "profile-kernels"
    return asked if asked.exists() else CONTROL / ("profile-stop" if running else "profile-start")


def obey(*_: object) -> None:
    """The signal handler that starts or stops the profiler, which belongs to the main thread.

    That thread gets the signal while it waits for requests.
    """
    import torch

    order = next_order()
    if torch.distributed.is_initialized() and torch.distributed.get_rank():
        return
    with contextlib.suppress(OSError):  # Another engine may have taken it.
        order.unlink()
        try:
            answer = kernels() if order.name == "profile-kernels" else stop() if running else start()
        except Exception as error:  # It would end the server.
            answer = {"error": repr(error)}
        (draft := order.with_suffix(".draft")).write_text(json.dumps(answer))
        draft.replace(order.with_suffix(".json"))


def watch(main_thread: int) -> None:
    while True:
        time.sleep(0.1)
        if next_order().exists():
            signal.pthread_kill(main_thread, WAKE)


if threading.current_thread() is threading.main_thread():
    signal.signal(WAKE, obey)
    threading.Thread(target=watch, args=[threading.get_ident()], daemon=True).start()
