"""Booting launches in turn, so that a drift of the machine weighs on all of them alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.study.decisions.findings import Contender
from autotune.study.stages.booter import Booter


@dataclass(frozen=True)
class Entrant:
    """A launch that takes part, with the booter of its study."""

    contender: Contender
    booter: Booter
    stress: bool = False
    """Whether its next boot must also show that it is safe."""

    @property
    def boots(self) -> int:
        return len(self.contender.boots)


def alternate(undecided: Callable[[], Sequence[Entrant]], most_boots: int) -> None:
    """Boot the launches that `undecided` names in the order ABBA, until it names none or time is up."""
    while turn := _next_turn(undecided(), most_boots):
        for entrant in turn:
            for_noise = entrant.boots > 0 and not entrant.stress
            boot = entrant.booter.boot(entrant.contender.trial, entrant.stress, for_noise)
            if boot.failure or not boot.measurements:
                break


def _next_turn(entrants: Sequence[Entrant], most_boots: int) -> list[Entrant]:
    """The entrants that have had the fewest boots, if there is time for all of them."""
    usable = [entrant for entrant in entrants if entrant.contender.number not in entrant.booter.given_up]
    if not usable or len(usable) < min(len(entrants), 2) or (fewest := min(e.boots for e in usable)) >= most_boots:
        return []
    turn, budget = [entrant for entrant in usable if entrant.boots == fewest], usable[0].booter.budget()
    seconds = [entrant.booter.seconds(entrant.contender.trial, entrant.stress) for entrant in turn]
    if fewest == 0:
        # A gain rests on the first boot of each side, so that one may run into the budget's grace.
        fitting = (
            e for e, own in zip(turn, seconds, strict=True) if own.likely <= budget.left or own.high <= budget.deadline
        )
        return list(fitting)[:1]
    return turn[:: -1 if fewest % 2 else 1] if sum(own.likely for own in seconds) <= budget.left else []
