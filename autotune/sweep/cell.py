"""A cell of a running sweep: an ordinary study, which is advanced in turns."""

import copy
import math
from dataclasses import dataclass, field, replace

from autotune.execution.pool import Pool
from autotune.search.acquisition import best_candidates
from autotune.search.search import Search
from autotune.study.decisions.budget import first_plain_boot
from autotune.study.optimize import advance, optimize
from autotune.study.run import reopened
from autotune.study.setup.after import with_earlier
from autotune.study.state import State
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher
from autotune.sweep.figures import level_of, text_ratio, unchecked_finalist, why_unfit

_HOPE = 3
"""A cell may yet gain this many times what its best candidate is expected to."""


@dataclass(frozen=True)
class Standing:
    """Where a cell stood when its last turn ended. Levels are logarithms of the objective's figure."""

    state: State
    baseline: float = -math.inf
    leader: float = -math.inf
    hope: float = 0
    """How far its own search may still raise the leader."""
    boots: int = 0
    checking: float = 0
    """The most seconds that the leader's first plain boot should take."""


@dataclass(eq=False)
class Cell:
    name: str
    group: str
    state: State
    store: Store
    secrets: dict[str, str]
    watcher: Watcher
    first: "Cell | None" = None
    """The first cell of its group, whose answers and whose tokens the others are measured by."""
    searched_out: bool = False
    error: str = ""
    standing: Standing = field(init=False)

    def __post_init__(self) -> None:
        self.take_stock()

    @property
    def width(self) -> int:
        return self.state.problem.deployment.widest

    @property
    def finished(self) -> bool:
        return self.state.progress.due == "nothing"

    @property
    def ran_out(self) -> bool:
        """Whether it has ended without the time to check its finalist."""
        return self.finished and unchecked_finalist(self.state) is not None

    @property
    def is_fit(self) -> bool:
        """Whether it has served, with answers that let it win."""
        first = (self.first or self).standing.state
        return not self.error and self.standing.leader > -math.inf and not why_unfit(self.standing.state, first)

    def level(self, own: float) -> float:
        """One of its levels, for the same text as the first cell's."""
        return own - math.log(text_ratio(self.standing.state, (self.first or self).standing.state))

    def take_stock(self) -> None:
        """Note where it stands, in a copy that others may read while it runs."""
        state, history = self.state, copy.copy(self.state.history)
        history.trials, history.boots = list(history.trials), dict(history.boots)
        frozen = replace(state, history=history)
        if (reference := history.reference) is None:
            self.standing = Standing(frozen)
            return
        search = Search(state.problem, history).update(state.search_workload, state.pace)
        leader = state.best if self.finished and not self.ran_out else search.posterior.ranked[0]
        gains = () if self.finished else (candidate.gain for candidate in best_candidates(search))
        level = level_of(state, leader) if leader else -math.inf
        hope, checking = _HOPE * max(gains, default=0), first_plain_boot(search, leader or reference).high
        self.standing = Standing(frozen, level_of(state, reference), level, hope, len(history.boots), checking)

    def learn_from(self, other: State) -> None:
        """Take over what another cell has found, as `--after` does."""
        self.state.problem = with_earlier(self.state.problem, other, [])
        self.store.put(problem=self.state.problem)

    def search(self, pool: Pool, seconds: float, boots: int) -> None:
        """Measure the baseline if it lacks one, and otherwise make so many boots of the search."""
        self._allow(seconds)
        before = len(self.state.history.boots)
        advance(self.state, self.store, pool, self.watcher, boots)
        self.searched_out = len(self.state.history.boots) == before or self.state.history.reference is None

    def finish(self, pool: Pool, seconds: float, searches: bool) -> None:
        """Bring the study to its verdict."""
        self._allow(seconds)
        optimize(self.state, self.store, pool, self.watcher, searches)

    def allow_only(self, seconds: float) -> None:
        progress = self.state.progress
        self.state.progress = progress.but(
            allowance=progress.allowance.but(seconds=progress.spent + max(seconds, 1e-3))
        )

    def _allow(self, seconds: float) -> None:
        progress = self.state.progress
        self.allow_only(seconds)
        if self.finished:
            self.state.progress = reopened(progress, self.state.progress.allowance)
