"""A study's plan on the screen."""

from autotune.cli.screen import print_table, say
from autotune.report.setup import setup_rows
from autotune.search.space import shown_value
from autotune.study.state import State


def print_plan(state: State) -> None:
    space = state.problem.space
    print_table(setup_rows(state))
    say()
    say("Searched" if space.knobs else "No knob is left to search: the launch would only be proved.", bold=True)
    print_table((name, ", ".join(map(shown_value, knob.values))) for name, knob in space.knobs.items())
    if space.left_out:
        say()
        say("Left out", bold=True)
        print_table(
            (cut.knob, f"{', '.join(map(shown_value, cut.values)) or 'all'}: {cut.reason}") for cut in space.left_out
        )
    for note in state.progress.notes:
        say()
        say(note)
