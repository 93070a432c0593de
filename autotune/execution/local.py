"""The worker on this machine."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import TypeVar

from autotune.engine.causes import Cause, Failure
from autotune.engine.endpoint import EndpointError
from autotune.engine.environment import server_env
from autotune.engine.flashinfer_build import BuildOrder, BuildState, FlashInferBuild, builds_resting
from autotune.engine.gpu_time import GpuSeconds, by_family, start_profile, stop_profile
from autotune.engine.install import Install
from autotune.engine.late_builds import logging_each_build
from autotune.engine.launcher import Launchers
from autotune.engine.server import Hooks, Server
from autotune.execution.slices import profile_slices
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
from autotune.hardware.gpus import Gpu, read_gpus, starved_host
from autotune.launch.launch import Launch
from autotune.launch.secrets import redact
from autotune.measure.exam import Answers, Exam, take_exam
from autotune.measure.load import ClientLostError, LoadClient
from autotune.measure.measurement import Measurement
from autotune.measure.row_fitting import Counted, count_rows
from autotune.measure.rows import Row
from autotune.measure.soak import Round, Sent
from autotune.measure.soak_rounds import send_round
from autotune.threads import in_thread
from autotune.units import GIB

_MEMORY_SLACK = 256 * 2**20
_MEMORY_WAIT_SECONDS = 30
# A prompt is read in silence. Each so many tokens of it add one more span of patience.
_TOKENS_PER_PATIENCE = 50_000
_STRAY_DRAFTS = 0.005
"""The tokens a step that may be counted late, for the load before."""

Reply = TypeVar("Reply")


class LocalWorker:
    def __init__(self, install: Install, secrets: dict[str, str], patience: float) -> None:
        self._install, self._secrets, self._patience = install, secrets, patience
        self._client = LoadClient()
        self._launchers = Launchers(install.python)
        self._build: FlashInferBuild | None = None
        self._build_order: BuildOrder | None = None
        self._server: Server | None = None
        self._gpus: Sequence[Gpu] = ()
        self._free_before: int | None = None
        self._replicas: list[LocalWorker] = []
        self._shares_gpus = False
        self._deadline = float("inf")
        self._cancelled = threading.Event()

    def use(self, install: Install, secrets: dict[str, str]) -> None:
        self._cancelled.clear()
        if install != self._install:
            self._launchers.close()
            self._launchers = Launchers(install.python)
        self._install, self._secrets = install, secrets

    def import_ahead(self, launch: Launch, gpus: Sequence[Gpu]) -> None:
        """Begin to import vLLM for the first boot of this launch."""
        self._launchers.for_launch(launch, server_env(launch, gpus, self._secrets), import_ahead=True, hooked=True)

    def boot(self, order: BootOrder) -> Booted:
        self._client.prepare(order.replicas)  # It imports while the server boots.
        before, width = read_gpus(order.gpus), len(order.gpus) // order.replicas
        self._gpus, self._free_before = order.gpus, before.free_bytes
        orders = [order.but(gpus=order.gpus[index * width :][:width]) for index in range(order.replicas)]
        # Each has other GPUs in its environment, and so a launcher of its own.
        self._replicas = [self._helper(Launchers(self._install.python)) for _ in orders[1:]]
        others = [in_thread(functools.partial(w._start, o)) for w, o in zip(self._replicas, orders[1:], strict=True)]
        try:
            booted = self._start(orders[0])
            for other in others:
                other.result()
        except BaseException:
            for replica in self._replicas:
                replica._deadline = 0
            wait(others)
            raise
        return booted.but(neighbours=before.processes)

    def _start(self, order: BootOrder) -> Booted:
        self._allow(order.time_left)
        launch, hooks = logging_each_build(order.launch, self._install), Hooks(order.live_limits, order.profile)
        self._server = server = Server(launch, order.gpus, self._secrets, hooks, self._install.image_id)
        env = server_env(order.launch, order.gpus, self._secrets)
        if failure := server.boot(
            self._launchers.for_launch(order.launch, env, order.import_ahead, any(hooks)), self._patience, self._tick
        ):
            raise TrialFailedError(failure)
        return Booted(facts=server.facts(self._tick), limits=server.limits.applied())

    def measure(self, load: Load, once: bool = False) -> Measurement:
        with self._serving(load.time_left) as server, builds_resting() if load.scored else contextlib.nullcontext():
            if load.limits and not self._await(functools.partial(server.limits.apply, load.limits)):
                evidence = "autotune_limits did not confirm the new batch limits."
                raise TrialFailedError(Failure(cause=Cause.UNKNOWN, evidence=evidence))
            self._await(lambda: self._client.prepare_for(server.endpoint, load.workload))
            patience = self._patience_for(load.workload.longest)
            servers = [worker._server for worker in (self, *self._replicas) if worker._server]
            endpoints, built = [each.endpoint for each in servers], sum(map(Server.kernels_built, servers))
            measurement = self._client.measure(
                endpoints, load.workload, load.seed, self._gpus, load.give_up_after, patience, self._tick, once
            )
            if measurement.stalled:
                raise self._stall(patience)
            if measurement.failed_requests:
                raise EndpointError(f"{measurement.failed_requests} requests failed. {measurement.error}")
            if load.limits and (depth := load.limits.depth):
                measurement = _at_depth(measurement, depth)
            return measurement.but(built_kernels=sum(map(Server.kernels_built, servers)) > built)

    def profile(self, load: Load) -> GpuSeconds:
        server = self._server
        assert server

        def tick() -> None:
            self._tick()
            if server.ended():
                raise TrialFailedError(server.failure())

        self._allow(load.time_left)
        try:
            start_profile(server.control, tick)
            self.measure(load, once=True)
            return by_family(stop_profile(server.control, tick))
        except ValueError:
            return {}

    def survey(self, order: SurveyOrder) -> list[SliceOutcome]:
        self._gpus = order.boots[0].gpus
        self._free_before = read_gpus(self._gpus).free_bytes
        return profile_slices(order, self.beside, self._await_memory)

    def build_flashinfer(self, order: BuildOrder) -> BuildState:
        try:
            if self._build and self._build_order != order:
                if self._build.state().state == "running":
                    return BuildState(state="running")  # Another study of the sweep came first.
                self._build.close()
                self._build = None
            self._build, self._build_order = self._build or FlashInferBuild(order, self._install.python), order
        except OSError as error:
            return BuildState(state="failed", evidence=str(error))
        return self._build.state()

    def answer(self, exam: Exam, time_left: float) -> Answers:
        with self._serving(time_left) as server:
            return self._await(lambda: take_exam(server.endpoint, exam), exam.depth)

    def soak(self, order: Round, time_left: float) -> Sent:
        with self._serving(time_left) as server:
            sent = self._await(lambda: send_round(server.endpoint, order), order.context)
            return sent.but(free_bytes=read_gpus(self._gpus).free_bytes, evidence=redact(sent.evidence, self._secrets))

    def count_rows(self, rows: Sequence[Row], time_left: float) -> Counted:
        with self._serving(time_left) as server:
            return self._await(lambda: count_rows(server.endpoint, rows))

    def stop(self) -> Stopped:
        while self._replicas:
            (replica := self._replicas.pop()).stop()
            replica._launchers.close()
        if (server := self._server) is None:
            return Stopped()
        stopped = Stopped(log=server.log(), facts=server.reading().facts)
        server.stop(at_once=starved_host(self._gpus) is not None)
        self._server = None
        if not self._shares_gpus:
            self._await_memory()
        return stopped

    def glimpse(self) -> Glimpse:
        if (server := self._server) is None:
            return Glimpse()
        return Glimpse(phase=server.boot_progress(), answers=server.endpoint.answers, log=server.new_lines())

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self) -> None:
        self.stop()
        self._client.close()
        if not self._shares_gpus:
            self._launchers.close()
        if self._build:
            self._build.close()
            self._build = None

    def beside(self) -> "LocalWorker":
        """A worker for one of several servers on the same GPUs. They share this one's import of vLLM."""
        return self._helper(self._launchers)

    def _helper(self, launchers: Launchers) -> "LocalWorker":
        worker = LocalWorker(self._install, self._secrets, self._patience)
        worker._launchers, worker._cancelled, worker._shares_gpus = launchers, self._cancelled, True
        return worker

    def _await_memory(self) -> None:
        """The driver frees a dead process's memory a little later, and the next boot would count it as taken."""
        deadline = time.monotonic() + _MEMORY_WAIT_SECONDS
        while self._free_before and time.monotonic() < deadline:
            if (read_gpus(self._gpus).free_bytes or 0) >= self._free_before - _MEMORY_SLACK:
                break
            time.sleep(0.1)

    def _allow(self, seconds: float | None) -> None:
        self._deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        self._tick()

    def _await(self, ask: Callable[[], Reply], longest_prompt: int = 0) -> Reply:
        """Wait for blocking requests. Their thread can be left behind, and ends when its server does."""
        reply, patience = in_thread(ask), self._patience_for(longest_prompt)
        assert self._server
        endpoint, started = self._server.endpoint, time.monotonic()
        while not wait([reply], timeout=0.05).done:
            self._tick()
            if time.monotonic() - max(started, endpoint.last_answer) > patience:
                raise self._stall(patience)
        return reply.result()

    def _patience_for(self, longest_prompt: int) -> float:
        return self._patience * (1 + longest_prompt // _TOKENS_PER_PATIENCE)

    def _stall(self, seconds: float) -> TrialFailedError:
        stall = Failure(cause=Cause.TIMEOUT, evidence=f"The server sent nothing for {seconds:.0f} s.")
        return TrialFailedError((self._server and self._server.reading().failure) or stall)

    def _tick(self) -> None:
        if self._cancelled.is_set() or time.monotonic() > self._deadline:
            raise OutOfTimeError
        if (left := starved_host(self._gpus)) is not None:
            evidence = f"The host had only {left / GIB:.1f} GiB of its unified memory left, so the server was stopped."
            raise TrialFailedError(Failure(cause=Cause.HOST_OOM, evidence=evidence))

    @contextlib.contextmanager
    def _serving(self, time_left: float | None = None) -> Iterator[Server]:
        """Turns a request that failed into the failure behind it."""
        server = self._server
        assert server
        self._allow(time_left)
        try:
            yield server
        except ClientLostError as error:
            raise TrialFailedError(Failure(cause=Cause.WORKER_LOST, evidence=str(error))) from None
        except EndpointError as error:
            # A dying engine drops its streams before it has logged why.
            deadline = time.monotonic() + min(self._patience, 3)
            while not server.ended() and not server.reading().failure and time.monotonic() < deadline:
                time.sleep(0.1)
            refused = Failure(cause=Cause.REQUEST_FAILED, evidence=redact(str(error), self._secrets))
            raise TrialFailedError(
                server.failure() if server.ended() else server.reading().failure or refused
            ) from None


def _at_depth(measurement: Measurement, depth: int) -> Measurement:
    """The measurement without the positions that were not drafted, which the server counts all the same."""
    if sum(measurement.accepted_drafts[depth:]) > _STRAY_DRAFTS:
        raise TrialFailedError(Failure(cause=Cause.UNKNOWN, evidence="autotune_limits did not lower the depth."))
    return measurement.but(accepted_drafts=measurement.accepted_drafts[:depth])
