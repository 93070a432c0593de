"""A study's plan on the screen."""

from autotune.cli.screen import print_json, print_table, say
from autotune.report.model import model_facts, model_rows
from autotune.report.setup import setup_rows
from autotune.search.history import History
from autotune.search.search import Search
from autotune.search.space import shown_values
from autotune.study.decisions.budget import least_study, rounded_up
from autotune.study.state import State
from autotune.units import counted, format_budget


def print_plan(state: State, as_json: bool) -> None:
    space, deployment = state.problem.space, state.problem.deployment
    if as_json:
        searched = {name: knob.values for name, knob in space.knobs.items()}
        left_out, notes = [cut.model_dump() for cut in space.left_out], state.progress.notes
        return print_json(
            {"model": model_facts(deployment), "searched": searched, "left_out": left_out, "notes": notes}
        )
    model, *others = setup_rows(state)
    print_table([model, *model_rows(deployment), *others, ("Estimate", _estimate(state))])
    say()
    say("Searched" if space.knobs else "No knob is left to search: the launch would only be proved.", bold=True)
    print_table((name, shown_values(knob.values, name)) for name, knob in space.knobs.items())
    if space.left_out:
        say()
        say("Left out", bold=True)
        print_table(
            (cut.knob, f"{shown_values(cut.values, cut.knob) or 'all'}: {cut.reason}") for cut in space.left_out
        )
    for note in state.progress.notes:
        say()
        say(note)
    return None


def _estimate(state: State) -> str:
    budget, search = state.budget, Search(state.problem, History()).update(state.workload, state.pace)
    trial = search.costs.trial({}).likely
    least = trial + least_study(search).likely
    boots = counted(int((budget - least) / trial) + 2, "boot")
    fits = f"has room for about {boots} of the search" if least < budget else "may be too small"
    return (
        f"the smallest useful study takes about {format_budget(rounded_up(least))}, so the budget {fits}. "
        "This is a guess from the model's size; the first boot corrects it"
    )
