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
            places = range(len(order.boots))[first : first + at_once]
            outcomes += _side_by_side([_Slice(new_worker(), order, place, deadline) for place in places])
            await_memory()
    return outcomes


def _at_once(order: SurveyOrder) -> int:
    gpus = order.boots[0].gpus
    on_gpu = ((read_gpus(gpus).free_bytes or 0) - sum(gpu.kept_for_host for gpu in gpus)) / order.gpu_bytes
    on_host = _HOST_BYTES_EACH + order.gpu_bytes * any(gpu.unified for gpu in gpus)
    host = min(psutil.virtual_memory().available / on_host, len(os.sched_getaffinity(0))) * order.host_share
    return max(int(min(on_gpu, host / max(len(gpus), 1))), 1)


def _side_by_side(slices: Sequence["_Slice"]) -> list[SliceOutcome]:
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
    def __init__(self, worker: Worker, order: SurveyOrder, place: int, deadline: float) -> None:
        self.worker, self._boot, self._spare = worker, order.boots[place], order.spares.get(place)
        self._workload, self._deadline, self._ready = order.workload, deadline, False
        self._outcomes: list[SliceOutcome] = []

    @property
    def outcome(self) -> SliceOutcome:
        own, *spare = self._outcomes
        return own.but(spare=next(iter(spare), None))

    def boot(self) -> None:
        """Boot the slice, or else its spare. A kernel mostly fails at its first use, while the others still boot."""
        self._start(self._boot)
        if self._spare and self._outcomes[0].failure:
            self._start(self._spare)

    def profile(self) -> None:
        if self._ready:
            with self._noting_failure():
                load = Load(workload=self._workload, seed=2, time_left=self._deadline - time.monotonic(), scored=True)
                if not (seconds := self.worker.profile(load)):
                    raise TrialFailedError(Failure(cause=Cause.UNKNOWN, evidence="vLLM gave no profile of the GPU."))
                self._note(gpu_seconds=seconds)

    def close(self) -> None:
        self._stop()
        self.worker.close()

    def _start(self, boot: BootOrder) -> None:
        """Boot a slice and warm it up at the real lengths, since kernels compile and tune themselves on first use."""
        limit = min(self._deadline, time.monotonic() + (boot.time_left or float("inf")))
        self._outcomes.append(SliceOutcome())
        with self._noting_failure():
            self.worker.boot(boot.but(time_left=limit - time.monotonic()))
            self.worker.measure(Load(workload=self._workload.warm_up(), seed=1, time_left=limit - time.monotonic()))
            self._ready = True
        if not self._ready:
            self._stop()

    def _stop(self) -> None:
        if (stopped := self.worker.stop()).log:
            self._note(facts=stopped.facts, log=stopped.log)

    def _note(self, **found: object) -> None:
        self._outcomes[-1] = self._outcomes[-1].but(**found)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except TrialFailedError as error:
            self._note(failure=error.failure)
        except OutOfTimeError:
            if time.monotonic() < self._deadline:
                late = Failure(cause=Cause.TIMEOUT, evidence="The slice took far longer than it should.")
                self._note(failure=late)
