"""What a study runs on, and what it is after."""

from autotune.study.state import State
from autotune.units import GIB, counted, format_seconds


def setup_rows(state: State) -> list[tuple[str, str]]:
    problem, allowance = state.problem, state.progress.allowance
    deployment, objective = problem.deployment, problem.objective
    gpus, container = deployment.gpus, deployment.launch.container
    numbers = ", ".join(str(gpu.index) for gpu in gpus)
    budget, after = format_seconds(state.budget), state.definition.after
    return [
        ("Model", deployment.launch.model),
        ("vLLM", deployment.install.version + (f" in {container.image}" if container else "")),
        (
            "Device",
            f"GPU {numbers}: {gpus[0].name}, {gpus[0].total_bytes / GIB:.0f} GiB, SM {gpus[0].sm}, driver "
            f"{gpus[0].driver}"
            if gpus
            else "CPU",
        ),
        ("Objective", ", ".join([objective.goal, *map(str, objective.slos)])),
        ("Workload", _workload(state)),
        *[("After", f"{after}: {'; '.join(problem.earlier.changes) or 'nothing has changed'}")] * bool(after),
        (
            "Budget",
            budget
            + (" (the default; change it with --budget)" if not allowance.seconds else "")
            + (f", {counted(allowance.trials, 'trial')} at most" if allowance.trials else ""),
        ),
    ]


def workload_text(state: State) -> str:
    problem, workload = state.problem, state.workload
    if problem.objective.chooses_load:
        return f"{'own ' * bool(workload.rows)}requests of {workload.lengths}, at each load without its ramp"
    return str(workload) + ", and in proportion on more GPUs" * (
        problem.objective.compares_layouts and len(problem.deployment.gpus) > 1
    )


def _workload(state: State) -> str:
    text, workload = workload_text(state), state.workload
    if "requests" in workload.adjustable and not workload.rate:
        text += "; the number of requests follows the baseline's speed"
    if workload.adjustable and not workload.named:
        text += "; as you named no lengths, a slow machine gets shorter ones"
    return text
