"""Building FlashInfer's attention kernels in the background: the tuner's side of `hooks/autotune_flashinfer.py`."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Literal

import psutil

from autotune.engine.environment import HOOKS, cache_folder, server_env
from autotune.launch.launch import Launch
from autotune.record import Record

_BYTES_A_JOB = 4 * 2**30
_NOT_INSTALLED = 3


class BuildOrder(Record):
    launch: Launch
    sm: int
    dtype: str
    head_size: int


class BuildState(Record):
    state: Literal["running", "built", "failed"]
    evidence: str = ""
    """The last error line of a failed build. Empty if FlashInfer is not installed."""


def builds_fp8_ahead(sm: int) -> bool:
    """Whether to prebuild the fp8 cache's kernels. Not on Hopper, where it takes others and FlashAttention reads it."""
    return sm != 90


def most_jobs() -> int:
    """The limit on parallel compilers, which leaves half of the cores and of the free memory to the servers.

    Ninja would start one on every core, and each takes gigabytes.
    """
    return max(min(len(os.sched_getaffinity(0)) // 2, int(psutil.virtual_memory().available / 2 / _BYTES_A_JOB)), 1)


@contextlib.contextmanager
def builds_resting() -> Iterator[None]:
    """Pause every background build on this host while the block runs."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):  # Then none has ever run.
            fcntl.flock(stack.enter_context((cache_folder() / "measuring.lock").open()), fcntl.LOCK_SH)
        yield


class FlashInferBuild:
    def __init__(self, order: BuildOrder, python: str) -> None:
        cache_folder().mkdir(parents=True, exist_ok=True)
        (lock := cache_folder() / "measuring.lock").touch()
        modules = [f"fa2:{order.dtype}", *[f"fa3:{order.dtype}"] * (order.sm == 90)]
        modules += ["fa2:float8_e4m3fn"] * builds_fp8_ahead(order.sm)
        defaults = {"MAX_JOBS": str(most_jobs()), "FLASHINFER_CUDA_ARCH_LIST": f"{order.sm // 10}.{order.sm % 10}"}
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, HOOKS / "autotune_flashinfer.py", lock, order.dtype, str(order.head_size), *modules],
            env=defaults | server_env(order.launch, (), {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            start_new_session=True,
        )

    def state(self) -> BuildState:
        if not (code := self._process.poll()):
            return BuildState(state="running" if code is None else "built")
        self._errors.seek(0)
        last = "".join(self._errors.read().strip().splitlines()[-1:])[:500] or f"It ended with exit code {code}."
        return BuildState(state="failed", evidence="" if code == _NOT_INSTALLED else last)

    def close(self) -> None:
        self._process.communicate()
        self._errors.close()
