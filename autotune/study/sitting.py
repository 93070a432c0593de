"""The steps that every boot shares, whether it searches or confirms."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from autotune.engine.causes import Cause, Failure
from autotune.engine.live_limits import Limits
from autotune.engine.spelling import launch_with
from autotune.errors import StudyError
from autotune.execution.bench import BootOrder, Load, TrialFailedError
from autotune.execution.pool import Lease
from autotune.measure.measurement import Measurement
from autotune.measure.output_check import find_corruption, why_unusable
from autotune.measure.sizing import target_seconds
from autotune.measure.workload import Workload
from autotune.search.history import Boot, Step
from autotune.study.ledger import Ledger

MOST_FAULTS = 3
"""After so many faults under one proposal, its settings take the blame after all."""
_PROOF_OUTPUT = 8


class Sitting:
    def __init__(self, ledger: Ledger, lease: Lease, boot: Boot) -> None:
        self.ledger, self.lease, self.boot = ledger, lease, boot
        self.problem, self.deployment = ledger.problem, ledger.problem.deployment
        self.shape = self.deployment.shape(boot.proposal.booted)
        self.limits: Limits | None = None
        self._loads = itertools.count()
        self._log = ""

    @property
    def context(self) -> int:
        return self.boot.facts.max_model_len or self.shape.length or self.deployment.checkpoint.max_length or 2048

    @property
    def random_weights(self) -> bool:
        return bool(self.deployment.given("load-format") == "dummy")

    def time_left(self, booting: bool) -> float:
        """Seconds after which the next step is cut off."""
        raise NotImplementedError

    def start(self) -> None:
        proposal = self.boot.proposal
        order = BootOrder(
            launch=launch_with(self.deployment, proposal.booted),
            gpus=self.lease.gpus,
            live_limits=proposal.live_limits,
            import_ahead=proposal.import_ahead,
            time_left=self.time_left(booting=True),
        )
        booted = self.lease.bench.boot(order)
        self.limits = booted.limits
        self.record(
            facts=booted.facts,
            served=True,
            screened=booted.limits is not None,
            neighbours=booted.neighbours,
            boot_seconds=self.ledger.elapsed() - self.boot.started,
        )

    def record(self, **changes: Any) -> None:
        self.boot = self.boot.but(**changes)
        self.ledger.put_boot(self.boot)
        self.ledger.save()

    def run(
        self, step: Step, workload: Workload, limits: Limits | None = None, give_up_after: float | None = None
    ) -> Measurement:
        """Each load has text of its own, so that none is served from the prefix cache."""
        seed = hash((self.problem.seed, self.boot.number, next(self._loads))) % 2**32
        time_left = self.time_left(booting=False)
        load = Load(workload=workload, seed=seed, limits=limits, give_up_after=give_up_after, time_left=time_left)
        with self.doing(step):
            return self.lease.bench.measure(load)

    def warm_up(self) -> None:
        """It lasts no longer than a measurement should, however long the workload takes."""
        workload, seconds = self.ledger.state.workload, self.ledger.state.yardstick.seconds or 1e-9
        wave = seconds * workload.in_flight / workload.requests
        self.run(Step.WARMING_UP, workload.warm_up(min(target_seconds(self.ledger.total) / wave, 1)))

    def fill_context(self, length: int) -> Measurement:
        output = min(_PROOF_OUTPUT, length // 2)
        workload = self.problem.workload.burst(self.problem.objective.streams, length - output, output)
        return self.run(Step.LONG_PROMPT, workload)

    def check_output(self) -> None:
        """The first server's answers become the reference for all others, and for itself after the load."""
        yardstick = self.ledger.state.yardstick
        if self.random_weights:
            self.ledger.note("The output check says nothing here, because the weights are random.")
        if self.random_weights or (yardstick.answers and not yardstick.checks_output):
            return
        tools = bool(self.deployment.given("tool-call-parser"))
        with self.doing(Step.CHECKING):
            answers = self.lease.bench.answer(self.context, tools, self.time_left(booting=False))
        if yardstick.answers is None:
            unusable = why_unusable(answers)
            self.ledger.fix_yardstick(answers=answers, checks_output=not unusable)
            if unusable:
                self.ledger.note(unusable)
            elif tools and not answers.tool_calls:
                self.ledger.note("The baseline made no tool call when asked for one, so tool calls are not checked.")
        elif corruption := find_corruption(yardstick.answers, answers):
            raise TrialFailedError(Failure(cause=Cause.WRONG_OUTPUT, evidence=corruption))

    def stop(self) -> None:
        with self.doing(Step.STOPPING):
            stopped = self.lease.bench.stop()
        self._log = stopped.log or self._log
        if not self.boot.served and stopped.log:
            self.boot = self.boot.but(facts=stopped.facts)

    def end(self) -> Boot:
        return self.ledger.end_boot(self.boot, self._log)

    def is_machine_fault(self, failure: Failure) -> bool:
        """A full disk is one that no retry mends, so it stops the study."""
        if failure.cause is Cause.DISK_FULL:
            raise StudyError(f"vLLM ran out of disk space: {failure.evidence} Free some; the study so far is whole.")
        if failure.cause is Cause.GPU_BUSY:
            # A share that fitted when the study began fails only because something else has come.
            fitted = all(self.shape.share * gpu.total_bytes < gpu.free_bytes - 2**29 for gpu in self.deployment.gpus)
            return fitted or "memory profiling" in failure.evidence
        other_cards = not self.boot.proposal.faults and len(self.deployment.gpus) >= 2 * self.boot.gpus
        if failure.cause in (Cause.CUDA_FAULT, Cause.DRIVER) and other_cards:
            # One failing card looks just like a bad setting or driver. Other cards can tell them apart.
            return True
        lost_driver = failure.cause is Cause.DRIVER and "PTX" not in failure.evidence and self.ledger.history.reference
        return failure.cause in (Cause.PORT_IN_USE, Cause.WORKER_LOST) or bool(lost_driver)

    def names_hook(self, name: str) -> bool:
        """Whether one of the tuner's own hooks is in a traceback."""
        return f"{name}.py" in self._log or f"No module named '{name}'" in self._log

    @contextlib.contextmanager
    def doing(self, step: Step) -> Iterator[None]:
        """Shows the step, and times it."""
        self.ledger.active[self.boot.number].step, started = step, self.ledger.elapsed()
        try:
            yield
        finally:
            seconds = self.boot.steps.get(step, 0) + self.ledger.elapsed() - started
            self.boot = self.boot.but(steps=self.boot.steps | {step: seconds})
