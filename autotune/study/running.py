"""The boots that are under way."""

from dataclasses import dataclass

from autotune.execution.pool import Lease
from autotune.search.history import Proposal, Step
from autotune.study.storage.optuna_trials import AskedTrial


@dataclass
class RunningBoot:
    lease: Lease
    proposal: Proposal
    started: float
    asked: AskedTrial | None
    """The trial that it has yet to answer, which holds one of those that --trials allows."""
    step: Step = Step.BOOTING
    step_started: float = 0
    detail: str = ""
    """How far the step has come, where the server tells."""

    def gpu_seconds(self, now: float) -> float:
        return (now - self.started) * len(self.lease.slots)


Running = dict[int, RunningBoot]
"""The running boots, by their numbers."""
