"""One run of a sweep: every baseline, a race among the cells that can win, their verdicts, and the ranking."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from autotune.errors import InputError, StudyError
from autotune.execution.pool import Lease, Pool
from autotune.study.clock import Clock
from autotune.study.decisions.findings import Contender
from autotune.study.session import open_session
from autotune.study.stages.alternate import Entrant, alternate
from autotune.sweep import schedule
from autotune.sweep.cell import Cell
from autotune.sweep.figures import gain_between
from autotune.sweep.gpus import Turns
from autotune.sweep.record import SweepRecord

_RACE_ENDS, _VERDICTS_END, _REST_ENDS = 0.55, 0.8, 0.9
"""The shares of the budget by which the search, the leaders' own confirmations and the other cells end."""
_MOST_PAIRS = 8
_TIE = 1.03
"""Two leaders that are surely within this ratio of each other need no further boots."""

Turn = Callable[[Cell, Pool], None]


class Night:
    def __init__(
        self,
        cells: Sequence[Cell],
        turns: Turns,
        record: SweepRecord,
        budget: float,
        save: Callable[[SweepRecord], None],
    ) -> None:
        self._cells, self._turns, self._budget, self._save = cells, turns, budget, save
        self.record, self.clock = record, Clock(turns.now, record.spent)
        self.phase = "Searching"

    def run(self) -> None:
        self.find_the_best()
        self._use_the_rest()
        self._note(finished_with=self._budget)

    def find_the_best(self) -> None:
        self._race()
        self.phase = "Confirming the studies that may win"
        self._in_turns(lambda cell: not cell.finished and self._may_win(cell), self._finishing(_VERDICTS_END))
        self._check_finalists()
        self._rank()

    def _race(self) -> None:
        """Baselines come first. After them, each boot goes to the cell that may win and has had the fewest."""

        def wanted(cell: Cell) -> bool:
            if cell.searched_out or cell.error:
                return False
            if cell.state.history.reference is None:
                return self._left(_VERDICTS_END) > 0
            has_more = not cell.finished or cell.state.progress.ended == "budget"
            return has_more and self._left(_RACE_ENDS) > 0 and self._may_win(cell)

        def search(cell: Cell, pool: Pool) -> None:
            if cell.state.history.reference and (teacher := schedule.teacher(cell, self._cells)):
                cell.learn_from(teacher.standing.state)
            cell.search(pool, self._left(_VERDICTS_END), len(pool.slots) // cell.width)

        self._in_turns(wanted, search, spreads=True)

    def _check_finalists(self) -> None:
        """Give the ranking's time to cells that may win but ran out of their share. Without an export they cannot."""
        waiting = [cell for cell in self._cells if cell.ran_out]

        def finish(cell: Cell, pool: Pool) -> None:
            waiting.remove(cell)
            cell.finish(pool, self._left(1), searches=False)

        self._in_turns(lambda cell: cell in waiting and self._may_win(cell), finish)

    def _use_the_rest(self) -> None:
        """Give the other cells their verdicts, with an equal share of the time that is left."""
        self.phase = "Finishing the other studies"
        before = [cell.standing.leader for cell in self._cells]

        def wanted(cell: Cell) -> bool:
            return not (cell.finished or cell.error) and (cell.standing.boots > 0 or self._left(_REST_ENDS) > 0)

        self._in_turns(wanted, self._finishing(_REST_ENDS, searches=True))
        if before != [cell.standing.leader for cell in self._cells]:
            self._rank()

    def _finishing(self, share: float, searches: bool = False) -> Turn:
        def finish(cell: Cell, pool: Pool) -> None:
            waiting = [c for c in self._cells if not (c.finished or c.error) and (searches or self._may_win(c))]
            waves = math.ceil(sum(c.width for c in waiting) / max(len(self._turns.pool.slots), 1))
            # A boot that is cut off is lost, so a cell that may win takes the time for it from the later phases.
            least = min(cell.standing.checking, self._left(1)) * (not searches)
            cell.finish(pool, max(self._left(share) / max(waves, 1), least), searches and cell.is_fit)

        return finish

    def _in_turns(self, wanted: Callable[[Cell], bool], turn: Turn, spreads: bool = False) -> None:
        """Run turns on free GPUs until no cell wants one. With `spreads`, a cell may take GPUs that would be idle."""
        turns, pool = self._turns, self._turns.pool
        try:
            while True:
                busy = [cell for cell, _ in turns.running.values()]
                queue = sorted((c for c in self._cells if c not in busy and wanted(c)), key=lambda c: c.standing.boots)
                for cell in queue:
                    if cell.width > pool.availability().widest:
                        cell.error = f"It needs {cell.width} GPUs, and too few are left. Check them, and go on."
                        continue
                    spare = max(len(pool.slots) // (len(queue) + len(busy)), cell.width)
                    several = spreads and pool.parallel and cell.state.history.reference
                    width = max(min(spare, pool.availability().free) // cell.width, 1) if several else 1
                    # A wide cell keeps its place, or narrow ones would take every GPU that comes free.
                    if (lease := pool.lease(width * cell.width)) is None:
                        break
                    turns.start(cell, lease, functools.partial(turn, cell))
                if not turns.running:
                    return self._note()
                self._end_turn()
        except BaseException:
            turns.stop()
            self._note()
            raise

    def _end_turn(self) -> None:
        cell, pool = self._turns.running.pop(ended := self._turns.next_ended())
        set_aside = pool.give_back()
        try:
            ended.result()
        except (InputError, StudyError) as error:
            # Where it only lost its GPUs, it goes on with others.
            cell.error = "" if set_aside else str(error)
        boots, entries = cell.standing.boots, self.record.entries
        cell.take_stock()
        if cell.standing.boots > boots and any(entry.ranked for entry in entries if entry.name == cell.name):
            # Its new boots did not alternate with its rivals', so the ranking must start over.
            entries = [entry.but(ranked=None) if entry.group == cell.group else entry for entry in entries]
        self._note(entries=entries)

    def _rank(self) -> None:
        """Confirm each group's leaders against each other, while nothing else runs."""
        self.phase = "Ranking the leaders"
        groups = {cell.group: schedule.leaders(cell, self._cells) for cell in self._cells}
        contests = [leaders for leaders in groups.values() if leaders]
        for number, leaders in enumerate(contests):
            if lease := self._turns.pool.lease(max(cell.width for cell in leaders)):
                with contextlib.suppress(StudyError):  # The ranking then rests on the boots that it has.
                    self._alternate(leaders, lease, self._left(1) / (len(contests) - number))
            self._note()

    def _alternate(self, leaders: list[Cell], lease: Lease, seconds: float) -> None:
        with contextlib.ExitStack() as stack:
            entrants = []
            for cell, contender in zip(leaders, self._contenders(leaders), strict=True):
                cell.allow_only(seconds)
                pool = self._turns.pool_for(cell, lease)
                stack.callback(cell.take_stock)
                stack.callback(pool.give_back)
                session = stack.enter_context(open_session(cell.state, cell.store, pool, cell.watcher))
                entrants.append(Entrant(contender, session.booter))
            alternate(functools.partial(_undecided, entrants), _MOST_PAIRS)

    def _contenders(self, leaders: list[Cell]) -> list[Contender]:
        """The leaders' exports. Earlier boots count only if they alternated with the very same launches."""
        entries = {entry.name: entry for entry in self.record.entries}
        exports = {cell.name: cell.state.best.number for cell in leaders if cell.state.best}
        if any((entries[name].ranked or [None])[0] != trial for name, trial in exports.items()):
            group = {name: entry.but(ranked=None) for name, entry in entries.items() if entry.group == leaders[0].group}
            for cell in leaders:
                group[cell.name] = group[cell.name].but(ranked=(exports[cell.name], len(cell.state.history.boots)))
            self._note(entries=list((entries := entries | group).values()))
        return [Contender(cell.state, *entries[cell.name].ranked or ()) for cell in leaders]

    def _may_win(self, cell: Cell) -> bool:
        return schedule.may_win(cell, self._cells)

    def _left(self, share: float) -> float:
        return share * self._budget - self.clock.elapsed()

    def _note(self, **changes: object) -> None:
        errors = {cell.name: cell.error for cell in self._cells}
        self.record = self.record.but(spent=self.clock.elapsed(), **changes)
        self.record = self.record.but(entries=[e.but(error=errors.get(e.name, e.error)) for e in self.record.entries])
        self._save(self.record)


def _undecided(entrants: list[Entrant]) -> list[Entrant]:
    """The best so far, and each leader that it has not been shown to beat or to tie with."""
    usable = [entrant for entrant in entrants if entrant.contender.number not in entrant.booter.given_up]
    if not all(entrant.boots for entrant in usable) or not usable:
        return usable * (len(usable) > 1)
    gains = [gain_between(entrant.contender, usable[0].contender) for entrant in usable]
    best = max(zip(usable, gains, strict=True), key=lambda pair: pair[1].ratio if pair[1] else 0)[0]
    behind = ((other, gain_between(other.contender, best.contender)) for other in usable if other is not best)
    unsure = [other for other, gain in behind if not (gain and gain.may_stop and gain.high < _TIE)]
    return [entrant for entrant in usable if entrant is best or entrant in unsure] * bool(unsure)
