"""The steps that every boot shares, whether it searches or confirms."""

import itertools
from typing import Any

from autotune.engine.causes import Cause, Failure
from autotune.engine.live_limits import Limits
from autotune.engine.spelling import launch_with
from autotune.errors import StudyError
from autotune.execution.bench import BootOrder, Load, TrialFailedError
from autotune.execution.pool import Lease
from autotune.measure.measurement import Measurement
from autotune.measure.output_check import find_corruption, why_unusable
from autotune.measure.workload import Workload
from autotune.search.history import Boot
from autotune.study.ledger import Ledger

MOST_FAULTS = 3
"""After so many faults under one proposal, its settings take the blame after all."""
_PROOF_OUTPUT = 8
_LOAD_GRACE_SECONDS = 60
"""A boot that has been paid for may finish a load of this length, whatever is left of the budget."""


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

    def start(self, time_left: float | None = None) -> None:
        proposal = self.boot.proposal
        order = BootOrder(
            launch=launch_with(self.deployment, proposal.booted),
            gpus=self.lease.gpus,
            live_limits=proposal.live_limits,
            import_ahead=proposal.import_ahead,
            time_left=time_left,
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
        self, step: str, workload: Workload, limits: Limits | None = None, give_up_after: float | None = None
    ) -> Measurement:
        """Each load has text of its own, so that none is served from the prefix cache."""
        self._show(step)
        seed = hash((self.problem.seed, self.boot.number, next(self._loads))) % 2**32
        time_left = max(self.ledger.remaining(), _LOAD_GRACE_SECONDS) if self.boot.confirms is None else None
        load = Load(workload=workload, seed=seed, limits=limits, give_up_after=give_up_after, time_left=time_left)
        return self.lease.bench.measure(load)

    def fill_context(self, length: int) -> Measurement:
        output = min(_PROOF_OUTPUT, length // 2)
        workload = self.problem.workload.burst(self.problem.objective.streams, length - output, output)
        return self.run(f"serving {length:,} tokens", workload)

    def check_output(self) -> None:
        """The first server's answers become the reference for all others, and for itself after the load."""
        yardstick = self.ledger.state.yardstick
        if self.random_weights:
            self.ledger.note("The output check says nothing here, because the weights are random.")
        if self.random_weights or (yardstick.answers and not yardstick.checks_output):
            return
        self._show("checking answers")
        tools = bool(self.deployment.given("tool-call-parser"))
        answers = self.lease.bench.answer(self.context, tools)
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
        self._show("stopping")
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

    def _show(self, step: str) -> None:
        self.ledger.active[self.boot.number].step = step
