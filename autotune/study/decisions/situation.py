"""The data that decisions are made from."""

from dataclasses import dataclass

from autotune.search.history import History, Proposal
from autotune.search.problem import Problem
from autotune.search.search import Search
from autotune.study.decisions.budget import Budget
from autotune.study.state import Calibration, Progress


@dataclass(frozen=True)
class Situation:
    """A study at one moment."""

    search: Search
    budget: Budget
    progress: Progress
    calibration: Calibration
    running: tuple[Proposal, ...]
    first_boot: int
    """The boots before this number came before a resume."""

    @property
    def problem(self) -> Problem:
        return self.search.problem

    @property
    def history(self) -> History:
        return self.search.history
