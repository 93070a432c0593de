"""A vLLM server for the length of one boot, with the steps that the search and the confirmation share."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from autotune.engine.causes import Cause, Failure
from autotune.engine.live_limits import Limits
from autotune.engine.shape import Shape
from autotune.engine.spelling import launch_with
from autotune.errors import StudyError
from autotune.execution.pool import Lease
from autotune.execution.worker import BootOrder, Load, OutOfTimeError, TrialFailedError
from autotune.measure.exam import Answers, Exam
from autotune.measure.measurement import Measurement
from autotune.measure.row_fitting import Counted
from autotune.measure.rows import Row
from autotune.measure.sizing import target_seconds
from autotune.measure.soak import Round, Sent
from autotune.measure.workload import Workload
from autotune.search.history import Boot, Profile, Step, Trial
from autotune.search.methods import Task, method_for
from autotune.search.models.host_limit import ungraphed_share
from autotune.search.problem import Problem
from autotune.study.recorder import Recorder
from autotune.study.view import StudyView

_MOST_REPEATS_FOR_BUILDS = 2

TimeLeft = Callable[[Step], float]
"""A function that gives the seconds after which a step is cut off."""


class RunningServer:
    def __init__(self, lease: Lease, boot: Boot, view: StudyView, recorder: Recorder, time_left: TimeLeft) -> None:
        self.boot, self.time_left = boot, time_left
        self.limits: Limits | None = None
        """The batch limits that the scheduler started with, if they can be changed."""
        self.log = ""
        self._lease, self._state, self._clock, self._recorder = lease, view.state, view.clock, recorder
        self._loads = Counter[Step]()

    @property
    def problem(self) -> Problem:
        return self._state.problem

    @property
    def shape(self) -> Shape:
        return self.problem.deployment.shape(self.boot.proposal.booted)

    @property
    def servers(self) -> int:
        return 1 if self.boot.searches or not self.boot.proposal.yields_trial else self.shape.replicas

    @property
    def context(self) -> int:
        longest = self.problem.deployment.checkpoint.max_length
        return self.boot.facts.max_model_len or self.shape.length or longest or 2048

    @property
    def capacity(self) -> int:
        return self.boot.facts.capacity or self.context

    @property
    def workload(self) -> Workload:
        return self._state.workload

    @property
    def random_weights(self) -> bool:
        return self.problem.deployment.random_weights

    @property
    def usable_context(self) -> int:
        """The context that its launch would be exported with. vLLM fits `auto` without any slack."""
        history, proposal = self._state.history, self.boot.proposal
        own = history.reference if self.is_baseline else None
        trial = own if self.boot.confirms is None else history.trials[self.boot.confirms]
        fitted = trial and (trial.proof or proposal.for_answers or not self.shape.length) and trial.context
        return min(self.context, fitted or self.context)

    @property
    def is_baseline(self) -> bool:
        """Whether it runs the launch that the others are measured against, or one that may become that."""
        reference, boot = self._state.history.reference, self.boot
        if self._state.calibration.side_a or reference is None:
            return not self._state.calibration.side_a
        own = boot.confirms == reference.number or (boot.searches and boot.number == reference.boot)
        return own or boot.proposal.for_answers

    def serve(self, work: Callable[[], None], on_failure: Callable[[Failure], None]) -> Boot:
        """Boot, do the work and stop. However that ends, the boot is recorded."""
        failure = None
        try:
            with self._recorder.following(self.boot.number):
                self._start()
                work()
        except TrialFailedError as error:
            failure = error.failure
        except OutOfTimeError:
            pass
        finally:
            try:
                self._stop()
                if failure and failure.cause is Cause.DISK_FULL:
                    raise StudyError(
                        f"vLLM ran out of disk space: {failure.evidence} Free some; the study so far is whole."
                    )
                if failure:
                    on_failure(failure)
            finally:
                self.boot = self._recorder.end_boot(self.boot, self.log)
        return self.boot

    def record(self, **changes: Any) -> None:
        self.boot = self.boot.but(**changes)
        self._recorder.put_boot(self.boot)
        self._recorder.save()

    def run(
        self, step: Step, workload: Workload, limits: Limits | None = None, give_up_after: float | None = None
    ) -> Measurement:
        with self._doing(step):
            load = self._load(step, workload, limits).but(give_up_after=give_up_after)
            measured = self._lease.worker.measure(load)
            # A shape that the warm-up did not reach stalls the server for seconds, and only once.
            for _ in range(_MOST_REPEATS_FOR_BUILDS * load.scored):
                if measured.built_kernels and (left := self.time_left(step)) > 2 * measured.seconds:
                    load = load.but(seed=hash((load.seed,)) % 2**32, time_left=left)
                    measured = self._lease.worker.measure(load)
            return measured

    def measure(self, task: Task, limits: Limits | None = None) -> Measurement:
        """Take one measurement. The search runs one replica of a layout, on its share of the load."""
        stands_for = self.shape.replicas / self.servers
        workload = task.workload.times(self.problem.load_share(self.shape) / stands_for)

        def send(workload: Workload, give_up_after: float | None = None) -> Measurement:
            return self.run(Step.MEASURING, workload, limits, give_up_after)

        return method_for(self.problem).measure(send, replace(task, workload=workload, stands_for=stands_for))

    def profile(self, trial: Trial, limits: Limits | None) -> None:
        """Record where the GPU's time goes. The load is also timed without the profiler, which slows the host."""
        workload, seen = self._state.search_workload, trial.measurements[0]
        observed = workload.rate or self.problem.objective.compares_layouts
        in_flight = (
            max(round(seen.requests_per_second * seen.e2e_ms.mean / 1000), 1) if observed else workload.in_flight
        )
        seconds = seen.e2e_ms.mean / 1000 or 1e-9
        wave = workload.wave(in_flight, min(target_seconds(self._state.budget) / seconds, 1))
        profile = Profile(
            trial=trial.number,
            gpu_seconds={},
            seconds=self.run(Step.PROFILING, wave, limits).seconds,
            ungraphed_share=ungraphed_share(self.problem.deployment.shape(trial.settings), wave),
        )
        try:
            with self._doing(Step.PROFILING):
                gpu_seconds = self._lease.worker.profile(self._load(Step.PROFILING, wave, limits))
        except TrialFailedError:
            gpu_seconds = {}
        self.record(profile=profile.but(gpu_seconds=gpu_seconds))

    def count_rows(self, rows: tuple[Row, ...]) -> Counted:
        with self._doing(Step.SIZING):
            return self._lease.worker.count_rows(rows, self.time_left(Step.SIZING))

    def warm_up(self) -> None:
        """Send a warm-up load, which lasts no longer than a measurement should."""
        workload, seconds = self.workload, self._state.calibration.seconds or 1e-9
        wave = seconds * workload.in_flight / workload.requests
        workload = workload.times(
            max(
                self.problem.load_share(self.shape) * self.servers / self.shape.replicas,
                self.servers / workload.in_flight,
            )
        )
        self.run(Step.WARMING_UP, workload.warm_up(min(target_seconds(self._state.budget) / wave, 1)))

    def fill_context(self, length: int) -> Measurement:
        return self.run(Step.LONG_PROMPT, self.long_prompts(self.problem.objective.streams, length))

    def long_prompts(self, requests: int, length: int) -> Workload:
        reference = self._state.history.reference
        # A latency limit must meet the same answer in the baseline, whose speed is not yet known.
        token_ms = reference and not self.problem.objective.slos and reference.measurements[0].tpot_ms.p50
        return self.problem.workload.full_context(requests, length, (token_ms or math.inf) / 1000)

    def answer(self, step: Step, exam: Exam) -> Answers:
        with self._doing(step):
            return self._lease.worker.answer(exam, self.time_left(step))

    def send(self, order: Round) -> Sent:
        with self._doing(Step.SOAKING):
            return self._lease.worker.soak(order, self.time_left(Step.SOAKING))

    @contextlib.contextmanager
    def under(self, traffic: str) -> Iterator[None]:
        """Name this kind of traffic in a failure of the server within the block."""
        try:
            yield
        except TrialFailedError as error:
            lost = error.failure.cause is Cause.WORKER_LOST
            raise TrialFailedError(error.failure if lost else error.failure.but(traffic=traffic)) from None

    def _load(self, step: Step, workload: Workload, limits: Limits | None) -> Load:
        """The order for one load. Each has text of its own, so that none is served from the prefix cache.

        Boots of the same number measure on the same text, whatever other steps came before.
        """
        self._loads[step] += 1
        seed = hash((self.problem.seed, self.boot.number, list(Step).index(step), self._loads[step])) % 2**32
        scored = step in (Step.SIZING, Step.MEASURING, Step.PROFILING)
        return Load(workload=workload, seed=seed, limits=limits, time_left=self.time_left(step), scored=scored)

    def _start(self) -> None:
        proposal = self.boot.proposal
        order = BootOrder(
            launch=launch_with(self.problem.deployment, proposal.booted),
            gpus=self._lease.gpus,
            replicas=self.servers,
            live_limits=proposal.live_limits,
            profile=proposal.profile,
            import_ahead=proposal.import_ahead,
            time_left=self.time_left(Step.BOOTING),
        )
        booted = self._lease.worker.boot(order)
        self.limits = booted.limits
        if self._state.history.reference is None:
            seqs, tokens = booted.limits and booted.limits.seqs, booted.facts.max_num_batched_tokens
            deployment = self.problem.deployment.corrected(proposal.booted, seqs, tokens)
            self._recorder.correct(self.problem.but(deployment=deployment))
        self.record(
            facts=booted.facts,
            served=True,
            screened=booted.limits is not None,
            neighbours=booted.neighbours,
            boot_seconds=self._clock.elapsed() - self.boot.started,
        )

    def _stop(self) -> None:
        with self._doing(Step.STOPPING):
            stopped = self._lease.worker.stop()
        self.log = stopped.log
        if not self.boot.served and stopped.log:
            self.boot = self.boot.but(facts=stopped.facts)

    @contextlib.contextmanager
    def _doing(self, step: Step) -> Iterator[None]:
        """Show the step, and time it."""
        self._recorder.show_step(self.boot.number, step)
        started = self._clock.elapsed()
        try:
            yield
        finally:
            seconds = self.boot.steps.get(step, 0) + self._clock.elapsed() - started
            self.boot = self.boot.but(steps=self.boot.steps | {step: seconds})
