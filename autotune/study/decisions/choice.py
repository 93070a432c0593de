"""`resume --confirm`: the user names the finalist."""

from autotune.errors import InputError
from autotune.search.changes import lossy_changes
from autotune.search.search import Search
from autotune.study.decisions.budget import first_plain_boot, rounded_up
from autotune.study.setup.definition import Allowance
from autotune.study.state import Progress, State
from autotune.study.verdict import Finalist

_TIME_TO_SPARE = 3
"""The budget is raised by this many times the estimate of one boot. Only what the boot takes is spent."""


def with_choice(state: State, number: int, given: Allowance) -> Progress:
    """The progress with this trial as the first finalist. If it is not safe, the export stays as it is."""
    history, progress = state.history, state.progress
    if not 0 <= number < len(history.trials):
        raise InputError(f"--confirm {number}: the study has no such trial. `autotune show` lists them.")
    if (trial := history.trials[number]).status != "complete":
        why = {"failed": "has failed", "abandoned": "was stopped as too slow", "infeasible": "misses a limit"}
        raise InputError(
            f"--confirm {number}: that trial {why[trial.status]}. Choose another, or take it unconfirmed with "
            f"`autotune export --trial {number}`."
        )
    search = Search(state.problem, history).update(state.search_workload, state.pace)
    chosen = Finalist(trial=number, chosen=True, lossy=bool(lossy_changes(search, trial.settings)))
    standing = progress.verdict.finalist if progress.verdict and progress.verdict.reason else None
    kept = [Finalist(**standing.model_dump(include=set(Finalist.model_fields)))] if standing else []
    kept = [each for each in kept if each.trial != number and trial is not history.reference]
    needed = rounded_up(progress.spent + _TIME_TO_SPARE * first_plain_boot(search, trial).high)
    allowance = progress.allowance.but(seconds=max(needed, state.budget)).updated(given)
    return progress.but(finalists=(chosen, *kept), due="confirm", searches_on=False, allowance=allowance)
