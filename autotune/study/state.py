"""All that a study knows about itself."""

from dataclasses import dataclass, field
from typing import Literal

from autotune.engine.knobs import Settings
from autotune.measure.exam import Answers
from autotune.measure.sizing import target_seconds, work
from autotune.measure.soak import Soak
from autotune.measure.workload import Workload
from autotune.record import Record
from autotune.search.history import History, Trial
from autotune.search.models.costs import Pace
from autotune.search.problem import Problem
from autotune.study.setup.definition import Allowance, Definition
from autotune.study.sizer import SharedSizing
from autotune.study.verdict import Ending, Finalist, Verdict

_GPU_BUDGET, _CPU_BUDGET = 3600.0, 600.0


class Progress(Record):
    """How far a study has come."""

    allowance: Allowance
    spent: float = 0
    gpu_seconds: float = 0
    notes: tuple[str, ...] = ()
    """What the user was told on the way, and should still know at the end."""
    secrets: tuple[str, ...] = ()
    """The names of the secrets that had a value when the study began."""
    due: Literal["search", "confirm", "nothing"] = "search"
    """The step at which a resume enters. A search begins with the baseline, if that has not been measured."""
    ended: Ending = "exhausted"
    finalists: tuple[Finalist, ...] = ()
    """The result of the latest search, best first."""
    searches_on: bool = False
    """Whether another round follows the confirmation that is due, because the user has allowed more."""
    verdict: Verdict | None = None
    """The verdict that stands while a further round runs. A round that no finalist won leaves none if it is redone."""


class SideA(Record):
    """What side B of a comparison needs to know of side A, whose reference answers it shares."""

    same_weights: bool
    more_precise: bool
    soak: Soak | None = None


class Calibration(Record):
    """The sized workload and the reference answers, which the first server that runs fixes."""

    workload: Workload | None = None
    shortened: Workload | None = None
    """A workload with shorter requests, which the search sends where the budget has no room for the real ones."""
    seconds: float | None = None
    """How long the workload is expected to take on the baseline."""
    text_tokens: int | None = None
    """In a sweep, the tokens that its tokenizer makes of a fixed text."""
    reference: Answers | None = None
    """The baseline's answers: first to a few short questions, and then at depth."""
    reference_of: Settings | None = None
    """The settings that gave them."""
    checks_output: bool = False
    """Whether the baseline's answers are those of a working model, so that others can be judged."""
    common_context: int | None = None
    """In a comparison, the shorter context of the two sides."""
    side_a: SideA | None = None

    @property
    def has_deep_reference(self) -> bool:
        return self.checks_output and bool(self.reference and self.reference.repeats)


@dataclass
class State:
    """A study in memory."""

    definition: Definition
    problem: Problem
    progress: Progress
    calibration: Calibration = field(default_factory=Calibration)
    history: History = field(default_factory=History)
    sizing: SharedSizing | None = None
    """In a sweep, the sizing of the workload that its rivals share. It is not stored."""
    stopped: bool = False
    """Whether the thread that runs it has been told to end."""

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
            (self.calibration.seconds or 5) / slowdown,
            slowdown,
            repeat_seconds=2.4 * target_seconds(self.budget),
            check_seconds=max(self.budget / 60, 5),
        )

    @property
    def needs_reference(self) -> bool:
        """Whether the baseline has yet to give its answers at depth, and may be able to."""
        calibration = self.calibration
        unusable = calibration.reference is not None and not calibration.checks_output
        return not (self.problem.deployment.random_weights or unusable or calibration.has_deep_reference)

    @property
    def baseline_soak(self) -> Soak | None:
        """The soak that shows which features the baseline handles."""
        if side_a := self.calibration.side_a:
            return side_a.soak
        return next(iter(self.history.soaks(self.history.reference)), None) if self.history.reference else None

    @property
    def best(self) -> Trial | None:
        """The winner; until there is a verdict, the leader, which is not proved."""
        if verdict := self.progress.verdict:
            return None if verdict.winner is None else self.history.trials[verdict.winner]
        return self.problem.objective.best(self.history.trials)
