"""A study's plan on the screen."""

from autotune.cli.screen import print_table, say
from autotune.search.space import value_text
from autotune.study.plan import default_budget
from autotune.study.state import State
from autotune.units import GIB, format_seconds


def setup_rows(state: State) -> list[tuple[str, str]]:
    problem, allowance = state.problem, state.progress.allowance
    deployment, objective = problem.deployment, problem.objective
    gpus, container = deployment.gpus, deployment.launch.container
    numbers = ", ".join(str(gpu.index) for gpu in gpus)
    goal = {
        "throughput": "the most output tokens a second" + " per GPU" * objective.per_gpu,
        "latency": "the lowest mean latency",
        "context": f"the longest context for {objective.streams} at a time, keeping {objective.min_speed:.0%} of the speed",
    }[objective.name]
    budget = format_seconds(allowance.seconds or default_budget(problem))
    return [
        ("Model", deployment.launch.model),
        ("vLLM", deployment.install.version + (f" in {container.image}" if container else "")),
        (
            "Device",
            f"GPU {numbers}: {gpus[0].name}, {gpus[0].total_bytes / GIB:.0f} GiB, SM {gpus[0].sm}"
            if gpus
            else "CPU",
        ),
        ("Objective", ", ".join([goal, *map(str, objective.slos)])),
        (
            "Workload",
            f"{state.workload}{'; sized on the baseline to last seconds' * bool(state.workload.adjustable)}",
        ),
        (
            "Budget",
            budget
            + (" (the default; change it with --budget)" if not allowance.seconds else "")
            + (f", {allowance.trials} trials at most" if allowance.trials else ""),
        ),
    ]


def print_plan(state: State) -> None:
    space = state.problem.space
    print_table(setup_rows(state))
    say()
    say(
        "Searched" if space.knobs else "No knob is left to search: the launch would only be proved.",
        bold=True,
    )
    print_table((name, ", ".join(_shown(knob.values))) for name, knob in space.knobs.items())
    if space.left_out:
        say()
        say("Left out", bold=True)
        print_table(
            (cut.knob, f"{', '.join(_shown(cut.values)) or 'all'}: {cut.reason}") for cut in space.left_out
        )
    for note in state.progress.notes:
        say()
        say(note)


def _shown(values: tuple[object, ...]) -> list[str]:
    return ["default" if value is None else value_text(value) for value in values]
