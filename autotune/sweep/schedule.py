"""Which cells a sweep spends its time on. Nothing here boots or stores."""

from collections.abc import Sequence

from autotune.sweep.cell import Cell
from autotune.sweep.figures import CLOSE

_WORTH_PASSING_ON = 0.03
_MOST_RANKED = 4


def rivals(cell: Cell, cells: Sequence[Cell]) -> list[Cell]:
    """The cells of its group that may win, the leader first."""
    group = (other for other in cells if other.group == cell.group and other.is_fit)
    return sorted(group, key=lambda other: -other.level(other.standing.leader))


def may_win(cell: Cell, cells: Sequence[Cell]) -> bool:
    """Whether a cell can still reach its group's leader: by its own search, or by what a rival has gained."""
    own = cell.standing
    if not (group := rivals(cell, cells)):
        return own.state.history.reference is not None and not cell.error  # None keeps the limits yet.
    if cell not in group:
        return False
    reach = own.leader + own.hope * (not cell.searched_out)
    if not (cell.searched_out or cell.finished or _has_tried_others_winner(cell)):
        reach = max(reach, own.baseline + max(_gain(other) for other in group))
    return cell.level(reach) + CLOSE >= group[0].level(group[0].standing.leader)


def teacher(cell: Cell, cells: Sequence[Cell]) -> Cell | None:
    """The rival whose findings this cell should start from, once there is one that has gained clearly more."""
    best = max(rivals(cell, cells), key=_gain, default=None)
    is_news = best and _gain(best) > _gain(cell) + _WORTH_PASSING_ON and not cell.state.problem.earlier.winner
    return best if is_news else None


def leaders(cell: Cell, cells: Sequence[Cell]) -> list[Cell]:
    """The finished cells of a group that are to be confirmed against each other: the best two, and those close."""
    group = [other for other in rivals(cell, cells) if other.finished and not other.ran_out]
    levels = [other.level(other.standing.leader) for other in group]
    close = [other for place, other in enumerate(group) if place < 2 or levels[place] + CLOSE >= levels[0]]
    return close[:_MOST_RANKED] if len(close) > 1 and cell.state.problem.objective.scores_workload else []


def _gain(cell: Cell) -> float:
    return max(0.0, min(cell.standing.leader - cell.standing.baseline, 10))


def _has_tried_others_winner(cell: Cell) -> bool:
    state = cell.standing.state
    winner = state.problem.earlier.winner
    return bool(winner) and any(winner.items() <= trial.settings.items() for trial in state.history.trials)
