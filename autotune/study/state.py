"""All that a study knows about itself, and the conclusion that it comes to."""

from dataclasses import dataclass, field
from typing import Literal

from autotune.measure.output_check import Answers
from autotune.measure.sizing import target_seconds, work
from autotune.measure.statistics import Gain
from autotune.measure.workload import Workload
from autotune.record import Record
from autotune.search.history import History, Trial
from autotune.search.models.costs import Pace
from autotune.search.problem import Problem
from autotune.search.space import LeftOut
from autotune.study.setup.definition import Allowance, Definition

_GPU_BUDGET, _CPU_BUDGET = 3600.0, 600.0

Status = Literal["proved", "likely", "no_gain", "inconclusive"]
Ending = Literal["budget", "trials", "exhausted"]


class Verdict(Record):
    """The result of a study, with trials by number. The figures behind it are in the boots that confirm them."""

    winner: int | None
    """The launch that is exported. None if none has passed a plain boot."""
    status: Status | None = None
    """How sure the gain is. `Store.load` works it out for a study that was stored without one."""
    finalist: int | None = None
    """The trial that was set against the reference, whichever won."""
    gain: Gain | None = None
    lossless: int | None = None
    """The best trial that is not lossy, where the winner is."""
    ended: Ending = "exhausted"
    settling_budget: float | None = None
    """The total budget that should settle an unsure verdict."""
    untried: tuple[LeftOut, ...] = ()
    confirmed_from: int = 0
    """The first boot that counts towards it."""

    @property
    def unsure(self) -> bool:
        return self.status in ("likely", "inconclusive")


class Progress(Record):
    allowance: Allowance
    spent: float = 0
    gpu_seconds: float = 0
    notes: tuple[str, ...] = ()
    """What the user was told on the way, and should still know at the end."""
    verdict: Verdict | None = None
    earlier_winners: tuple[int, ...] = ()
    """The trials that were exported before the present winner."""
    secrets: tuple[str, ...] | None = None
    """The names of the secrets that had a value when the study began."""
    reopened: bool = False
    """The study has gone on since that verdict, which stands until there is another."""
    wants_trials: bool = False
    """It went on with another number of trials, so it searches whatever its budget."""
    confirmed_from: int = 0
    """The first boot that counts for a new finalist. Those of an earlier search would not alternate with its own."""


class Calibration(Record):
    """The sized workload and the reference answers, which the first server that runs fixes."""

    workload: Workload | None = None
    shortened: Workload | None = None
    """What the search sends instead, as a last resort."""
    seconds: float | None = None
    """The workload takes so long on the baseline, as sizing expected it."""
    answers: Answers | None = None
    checks_output: bool = False


@dataclass
class State:
    definition: Definition
    problem: Problem
    progress: Progress
    calibration: Calibration = field(default_factory=Calibration)
    history: History = field(default_factory=History)

    @property
    def workload(self) -> Workload:
        return self.calibration.workload or self.problem.workload

    @property
    def search_workload(self) -> Workload:
        return self.calibration.shortened or self.workload

    @property
    def budget(self) -> float:
        return self.progress.allowance.seconds or (_GPU_BUDGET if self.problem.deployment.gpus else _CPU_BUDGET)

    @property
    def pace(self) -> Pace:
        slowdown = work(self.workload) / work(self.search_workload)
        return Pace(
            (self.calibration.seconds or 5) / slowdown, slowdown, repeat_seconds=2.4 * target_seconds(self.budget)
        )

    @property
    def best(self) -> Trial | None:
        """The winner; until there is a verdict, the leader, which is not proved."""
        if verdict := self.progress.verdict:
            return None if verdict.winner is None else self.history.trials[verdict.winner]
        return self.problem.objective.best(self.history.trials)
