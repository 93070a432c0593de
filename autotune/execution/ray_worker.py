"""A worker that is a Ray actor, and is replaced when that is lost."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import ray

from autotune.engine.causes import Cause, Failure
from autotune.engine.flashinfer_build import BuildOrder, BuildState
from autotune.engine.gpu_time import GpuSeconds
from autotune.engine.install import Install
from autotune.execution.worker import (
    Booted,
    BootOrder,
    Glimpse,
    Load,
    OutOfTimeError,
    SliceOutcome,
    Stopped,
    SurveyOrder,
    TrialFailedError,
)
from autotune.measure.exam import Answers, Exam
from autotune.measure.measurement import Measurement
from autotune.measure.row_fitting import Counted
from autotune.measure.rows import Row
from autotune.measure.soak import Round, Sent

_GRACE_SECONDS = 45


class RayWorker:
    def __init__(self, actor: Any, replace: Callable[[], Any]) -> None:
        self._actor, self._replace = actor, replace
        self._cancelled = threading.Event()
        self._study: tuple[Install, dict[str, str]] | None = None

    def use(self, install: Install, secrets: dict[str, str]) -> None:
        self._cancelled.clear()
        self._study = install, secrets

    def _ready(self) -> None:
        """Replace an actor that was lost, and tell it which study it serves."""
        self._actor = self._actor or self._replace()
        if self._study:
            self._call("use", *self._study)

    def boot(self, order: BootOrder) -> Booted:
        self._ready()
        return cast(Booted, self._call("boot", order))

    def measure(self, load: Load) -> Measurement:
        return cast(Measurement, self._call("measure", load))

    def profile(self, load: Load) -> GpuSeconds:
        return cast(GpuSeconds, self._call("profile", load))

    def survey(self, order: SurveyOrder) -> list[SliceOutcome]:
        self._ready()
        return cast(list[SliceOutcome], self._call("survey", order))

    def build_flashinfer(self, order: BuildOrder) -> BuildState:
        with contextlib.suppress(ray.exceptions.RayError):
            if actor := self._actor:
                return cast(BuildState, ray.get(actor.call.remote("build_flashinfer", order), timeout=5))
        return BuildState(state="running")

    def answer(self, exam: Exam, time_left: float) -> Answers:
        return cast(Answers, self._call("answer", exam, time_left))

    def soak(self, order: Round, time_left: float) -> Sent:
        return cast(Sent, self._call("soak", order, time_left))

    def count_rows(self, rows: Sequence[Row], time_left: float) -> Counted:
        return cast(Counted, self._call("count_rows", rows, time_left))

    def stop(self) -> Stopped:
        # A lost actor's server is ended by its keeper.
        with contextlib.suppress(TrialFailedError, OutOfTimeError):
            return cast(Stopped, self._call("stop")) if self._actor else Stopped()
        return Stopped()

    def glimpse(self) -> Glimpse:
        with contextlib.suppress(ray.exceptions.RayError):
            if actor := self._actor:
                return cast(Glimpse, ray.get(actor.call.remote("glimpse"), timeout=5))
        return Glimpse()

    def cancel(self) -> None:
        self._cancelled.set()
        if actor := self._actor:
            actor.call.remote("cancel")

    def close(self) -> None:
        self._cancelled.set()
        if actor := self._actor:
            with contextlib.suppress(TrialFailedError, OutOfTimeError):
                self._call("close")
            ray.kill(actor)
        self._actor = None

    def _call(self, method: str, *arguments: Any) -> Any:
        actor = self._actor
        try:
            pending, overdue = actor.call.remote(method, *arguments), 0
            while not ray.wait([pending], timeout=1)[0]:
                overdue += self._cancelled.is_set()
                if overdue > _GRACE_SECONDS:
                    raise OutOfTimeError
            result = ray.get(pending)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            ray.kill(actor)
            self._actor = None
            evidence = f"The Ray worker was lost: {str(error).strip().splitlines()[0]}"
            raise TrialFailedError(Failure(cause=Cause.WORKER_LOST, evidence=evidence)) from None
        if isinstance(result, Exception):
            raise result
        return result
