"""Booting slices side by side, and profiling them in turn."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from autotune.engine.causes import Cause, Failure
from autotune.execution.worker import (
    BootOrder,
    Load,
    OutOfTimeError,
    SliceOutcome,
    SurveyOrder,
    TrialFailedError,
    Worker,
)
from autotune.hardware.gpus import read_gpus
from autotune.units import GIB

_HOST_BYTES_EACH = 4 * GIB


def profile_slices(
    order: SurveyOrder, new_worker: Callable[[], Worker], await_memory: Callable[[], None]
) -> list[SliceOutcome]:
    deadline, at_once, outcomes = time.monotonic() + order.time_left, _at_once(order), list[SliceOutcome]()
    for first in range(0, len(order.boots), at_once):
        if time.monotonic() < deadline and (not outcomes or outcomes[0].gpu_seconds):
            outcomes += _side_by_side(order, order.boots[first : first + at_once], new_worker, deadline)
            await_memory()
    return outcomes


def _at_once(order: SurveyOrder) -> int:
    gpus = order.boots[0].gpus
    on_gpu = ((read_gpus(gpus).free_bytes or 0) - sum(gpu.kept_for_host for gpu in gpus)) / order.gpu_bytes
    on_host = _HOST_BYTES_EACH + order.gpu_bytes * any(gpu.unified for gpu in gpus)
    host = min(psutil.virtual_memory().available / on_host, len(os.sched_getaffinity(0))) * order.host_share
    return max(int(min(on_gpu, host / max(len(gpus), 1))), 1)


def _side_by_side(
    order: SurveyOrder, boots: Sequence[BootOrder], new_worker: Callable[[], Worker], deadline: float
) -> list[SliceOutcome]:
    slices = [_Slice(new_worker(), boot, order, deadline) for boot in boots]
    with ThreadPoolExecutor(len(slices)) as threads:
        try:
            list(threads.map(_Slice.boot, slices))
            for model_slice in slices:
                model_slice.profile()
        except BaseException:
            for model_slice in slices:
                model_slice.worker.cancel()
            threads.shutdown()
            raise
        finally:
            with ThreadPoolExecutor(len(slices)) as stoppers:
                list(stoppers.map(_Slice.close, slices))
    return [model_slice.outcome for model_slice in slices]


class _Slice:
    def __init__(self, worker: Worker, boot: BootOrder, order: SurveyOrder, deadline: float) -> None:
        self.worker, self.outcome = worker, SliceOutcome()
        self._boot, self._workload, self._deadline, self._ready = boot, order.workload, deadline, False

    def boot(self) -> None:
        """Boot the slice and warm it up at the real lengths, since kernels compile and tune themselves on first use."""
        limit = min(self._deadline, time.monotonic() + (self._boot.time_left or float("inf")))
        with self._noting_failure():
            self.worker.boot(self._boot.but(time_left=limit - time.monotonic()))
            self.worker.measure(Load(workload=self._workload.warm_up(), seed=1, time_left=limit - time.monotonic()))
            self._ready = True
        if not self._ready:
            self.close()

    def profile(self) -> None:
        if self._ready:
            with self._noting_failure():
                load = Load(workload=self._workload, seed=2, time_left=self._deadline - time.monotonic(), scored=True)
                if not (seconds := self.worker.profile(load)):
                    raise TrialFailedError(Failure(cause=Cause.UNKNOWN, evidence="vLLM gave no profile of the GPU."))
                self.outcome = self.outcome.but(gpu_seconds=seconds)

    def close(self) -> None:
        if (stopped := self.worker.stop()).log:
            self.outcome = self.outcome.but(facts=stopped.facts, log=stopped.log)
        self.worker.close()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except TrialFailedError as error:
            self.outcome = self.outcome.but(failure=error.failure)
        except OutOfTimeError:
            if time.monotonic() < self._deadline:
                late = Failure(cause=Cause.TIMEOUT, evidence="The slice took far longer than it should.")
                self.outcome = self.outcome.but(failure=late)
