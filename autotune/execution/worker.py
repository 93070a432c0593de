"""A worker boots one server at a time, measures it and stops it."""

from collections.abc import Sequence
from typing import Protocol

from pydantic import Field

from autotune.engine.causes import Failure
from autotune.engine.facts import Facts
from autotune.engine.flashinfer_build import BuildOrder, BuildState
from autotune.engine.gpu_time import GpuSeconds
from autotune.engine.install import Install
from autotune.engine.live_limits import Limits
from autotune.hardware.gpus import Gpu
from autotune.launch.launch import Launch
from autotune.measure.exam import Answers, Exam
from autotune.measure.measurement import Measurement
from autotune.measure.row_fitting import Counted
from autotune.measure.rows import Row
from autotune.measure.soak import Round, Sent
from autotune.measure.workload import Workload
from autotune.record import Record


class BootOrder(Record):
    launch: Launch
    gpus: tuple[Gpu, ...]
    replicas: int = 1
    """The number of servers, which divide the GPUs between them and share each load."""
    live_limits: bool = False
    profile: bool = False
    import_ahead: bool = False
    time_left: float | None = None
    """Seconds after which the boot is no longer of use."""


class Booted(Record):
    facts: Facts
    limits: Limits | None = None
    """The batch limits that the scheduler started with, if they can be changed."""
    neighbours: int = 0
    """The number of other processes on its GPUs."""


class Load(Record):
    workload: Workload
    seed: int
    limits: Limits | None = None
    give_up_after: float | None = None
    """Seconds after which it has lost, and is returned as abandoned."""
    time_left: float | None = None
    """Seconds after which the budget has no room for it."""
    scored: bool = False
    """Whether its speed counts, so that builds in the background must rest while it runs."""


class SurveyOrder(Record):
    """Slices that boot side by side, as far as the memory allows, and are then profiled in turn."""

    boots: tuple[BootOrder, ...]
    spares: dict[int, BootOrder] = Field(default_factory=dict)
    """The slice that takes the place of one that does not boot, by that one's position."""
    workload: Workload
    gpu_bytes: float
    """The memory that one slice takes of each GPU."""
    host_share: float = 1
    """The share of the host's free memory and cores that the slices may take."""
    time_left: float


class SliceOutcome(Record):
    """The GPU time or the failure of one slice. It has neither if the budget ran out."""

    gpu_seconds: GpuSeconds = Field(default_factory=dict)
    failure: Failure | None = None
    facts: Facts = Facts()
    log: str = ""
    spare: "SliceOutcome | None" = None
    """The outcome of the slice that took its place."""


class Stopped(Record):
    log: str = ""
    facts: Facts = Facts()


class Glimpse(Record):
    """What a server that is in use has to show."""

    phase: str = ""
    """How far its boot has come."""
    answers: int = 0
    """The number of requests that it has answered, apart from those of loads."""
    log: str = ""
    """The lines that it has logged since the last glimpse."""


class TrialFailedError(Exception):
    """Carries a failure from the worker to the trial that records it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class OutOfTimeError(Exception):
    """The budget ran out, or the study is stopping. Nothing is learned about the settings."""


class Worker(Protocol):
    """A runner of one server at a time. Every method but `stop` may raise TrialFailedError or OutOfTimeError."""

    def use(self, install: Install, secrets: dict[str, str]) -> None:
        """Serve another study from now on."""

    def boot(self, order: BootOrder) -> Booted: ...

    def measure(self, load: Load) -> Measurement: ...

    def profile(self, load: Load) -> GpuSeconds:
        """The GPU time of a load by family of kernels. Empty where this vLLM gives no profile."""

    def survey(self, order: SurveyOrder) -> list[SliceOutcome]:
        """Boot and profile slices. No other server may run on this worker meanwhile."""

    def build_flashinfer(self, order: BuildOrder) -> BuildState:
        """Begin the build in the background, unless that has been done, and tell how it stands. Any thread may ask."""

    def answer(self, exam: Exam, time_left: float) -> Answers: ...

    def soak(self, order: Round, time_left: float) -> Sent: ...

    def count_rows(self, rows: Sequence[Row], time_left: float) -> Counted: ...

    def stop(self) -> Stopped: ...

    def glimpse(self) -> Glimpse:
        """Look at the server. This and `cancel` may be called from another thread."""

    def cancel(self) -> None: ...

    def close(self) -> None: ...
