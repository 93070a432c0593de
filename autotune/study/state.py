"""All that a study knows about itself, and the conclusion that it comes to."""

from dataclasses import dataclass, field
from typing import Literal

from autotune.measure.output_check import Answers
from autotune.measure.statistics import Gain
from autotune.measure.workload import Workload
from autotune.record import Record
from autotune.search.history import History, Trial
from autotune.search.problem import Problem
from autotune.study.definition import Allowance, Definition


class Verdict(Record):
    """Trials by number. The figures behind it are in the boots that confirm them."""

    winner: int | None
    """None if nothing could be proved."""
    finalist: int | None = None
    """The trial that was set against the reference, whichever won."""
    gain: Gain | None = None
    lossless: int | None = None
    """The best trial that is not lossy, where the winner is."""
    ended: Literal["budget", "trials", "exhausted"] = "exhausted"


class Progress(Record):
    allowance: Allowance
    spent: float = 0
    gpu_seconds: float = 0
    notes: tuple[str, ...] = ()
    """What the user was told on the way, and should still know at the end."""
    verdict: Verdict | None = None
    confirmed_from: int = 0
    """The first boot that counts towards the verdict."""


class Yardstick(Record):
    """Fixed on the first server that runs."""

    workload: Workload | None = None
    answers: Answers | None = None
    checks_output: bool = False


@dataclass
class State:
    definition: Definition
    problem: Problem
    progress: Progress
    yardstick: Yardstick = field(default_factory=Yardstick)
    history: History = field(default_factory=History)

    @property
    def workload(self) -> Workload:
        return self.yardstick.workload or self.problem.workload

    @property
    def best(self) -> Trial | None:
        """The winner; until there is a verdict, the leader, which is not proved."""
        if verdict := self.progress.verdict:
            return None if verdict.winner is None else self.history.trials[verdict.winner]
        return self.problem.objective.best(self.history.trials)
