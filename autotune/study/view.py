"""Reading a study while it runs."""

import contextlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager

from autotune.search.search import Search
from autotune.study.clock import Clock
from autotune.study.decisions.budget import Budget
from autotune.study.decisions.situation import Situation
from autotune.study.running import Running
from autotune.study.state import State


class StudyView:
    """A read-only view of a running study, for the decisions and the terminal."""

    def __init__(self, state: State, clock: Clock, running: Running, lock: AbstractContextManager[object]) -> None:
        self.state, self.clock, self.running = state, clock, running
        self.search = Search(state.problem, state.history)
        self._lock, self._first_boot = lock, len(state.history.boots)

    def budget(self) -> Budget:
        state, owed = self.state, sum(boot.asked is not None for boot in list(self.running.values()))
        trials_left = (state.progress.allowance.trials or math.inf) - len(state.history.trials) - owed
        return Budget(state.budget, state.budget - self.clock.elapsed(), trials_left)

    @contextlib.contextmanager
    def now(self, with_pending: bool = False) -> Iterator[Situation]:
        """The study as it stands. Boots run in threads, and none of them records anything until the block ends."""
        with self._lock:
            state, running = self.state, tuple(boot.proposal for boot in self.running.values())
            self.search.problem = state.problem
            self.search.update(state.search_workload, state.pace, [p for p in running if with_pending and not p.slices])
            yield Situation(self.search, self.budget(), state.progress, state.calibration, running, self._first_boot)
