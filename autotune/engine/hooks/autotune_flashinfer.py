"""Builds FlashInfer's attention kernels into its own cache, without a GPU, and rests while anything is measured.

    autotune_flashinfer.py LOCK DTYPE HEAD_SIZE BACKEND:CACHE_DTYPE...

It ends with its standard input, however the tuner ends. What has been compiled by then is kept.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib.util
import os
import select
import signal
import sys
import time

import psutil

NOT_INSTALLED = 3
LONGEST_REST = 120
"""The longest pause in seconds. A server that needs one of these kernels waits for the build, so a pause must end."""


def build(dtype: str, head_size: int, modules: list[str]) -> None:
    import torch
    from flashinfer.jit import gen_batch_prefill_module
    from flashinfer.jit.attention import modules as generators

    # Newer releases serve fa2 from another module than their public function builds.
    for_fa2 = getattr(generators, "_gen_batch_prefill_primary_module", gen_batch_prefill_module)
    query = getattr(torch, dtype)
    for backend, cache in (module.split(":") for module in modules):
        types = (query, getattr(torch, cache), query, torch.int32)
        generate = for_fa2 if backend == "fa2" else gen_batch_prefill_module
        spec = generate(backend, *types, head_size, head_size, 0, False, False, False)
        if not spec.is_aot:
            spec.build(verbose=False)


def is_measuring(lock: str) -> bool:
    with open(lock, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def signal_descendants(number: int) -> None:
    """Signal every descendant process, twice, to catch those that were just starting.

    One signal to the group would not do, since Ninja gives each compiler a process group of its own.
    """
    for _ in range(2):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def supervise(builder: int, lock: str) -> int:
    resting, measured_since = False, time.monotonic()
    while not select.select([0], [], [], 0.05)[0]:
        if (ended := os.waitpid(builder, os.WNOHANG))[0]:
            return os.waitstatus_to_exitcode(ended[1])
        if not (measuring := is_measuring(lock)):
            measured_since = time.monotonic()
        if resting != (measuring and time.monotonic() - measured_since < LONGEST_REST):
            resting = not resting
            signal_descendants(signal.SIGSTOP if resting else signal.SIGCONT)
    signal_descendants(signal.SIGSTOP)
    signal_descendants(signal.SIGKILL)
    return 1


if __name__ == "__main__":
    if importlib.util.find_spec("flashinfer") is None:
        sys.exit(NOT_INSTALLED)
    if child := os.fork():
        sys.exit(supervise(child, sys.argv[1]))
    os.nice(19)
    build(sys.argv[2], int(sys.argv[3]), sys.argv[4:])
