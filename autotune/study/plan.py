"""A definition fitted to a machine: the problem to search, checked before anything boots."""

import math

from autotune.engine import deployment as knobs
from autotune.engine.deployment import Deployment
from autotune.errors import InputError
from autotune.measure.sizing import fit_context
from autotune.search.cut import cut_space
from autotune.search.problem import Problem
from autotune.search.rules import highest_share
from autotune.search.space import Knob
from autotune.study.definition import Definition
from autotune.units import GIB


def make_problem(definition: Definition, deployment: Deployment, notices: list[str]) -> Problem:
    checkpoint, shape, objective = deployment.checkpoint, deployment.shape({}), definition.objective
    if deployment.gpus and shape.gpus > deployment.widest:
        raise InputError(
            f"The launch needs {shape.gpus} GPUs, and the study has {deployment.widest}. "
            f"Name more with --gpu, or lower --{knobs.TENSOR_PARALLEL}."
        )
    longest = max(checkpoint.max_length, shape.length)
    if longest and (objective.min_context or 0) > longest:
        raise InputError(f"--min-context {objective.min_context} is above the model's maximum of {longest}. Lower it.")
    if objective.headroom and not deployment.gpus:
        raise InputError("--headroom is GPU memory to leave free, and this study runs on the CPU. Leave it out.")
    if shape.length and objective.name != "context":
        fit_context(definition.workload, shape.length, keep_lengths=bool(objective.slos))
    listed = _with_uncompiled(definition.knobs) if objective.name == "context" and deployment.gpus else definition.knobs
    space = cut_space(listed, deployment, definition.pins, definition.lossless, definition.text_only)
    if any(knob.asked for knob in definition.knobs.values()) and not space.knobs and space.left_out:
        reasons = "; ".join(f"{cut.knob}: {cut.reason}" for cut in space.left_out)
        raise InputError(f"Nothing in the space can be tuned here ({reasons}). Give other knobs or values.")
    if checkpoint.multimodal and not definition.text_only and not deployment.given("language-model-only"):
        notices.append(
            "This checkpoint is multimodal. If you send only text, --text-only can free its encoder's memory."
        )
    if objective.name == "throughput" and definition.workload.rate:
        notices.append(
            "At a fixed --rate, every setting that keeps up has the same throughput. Try --objective latency."
        )
    problem = Problem(
        deployment=deployment,
        space=space,
        objective=objective,
        workload=definition.workload.but(vocabulary=checkpoint.vocabulary or definition.workload.vocabulary),
        seed=definition.seed,
        boot_each=definition.boot_each,
    )
    return _with_share_for_headroom(problem) if objective.headroom else problem


def _with_uncompiled(listed: dict[str, Knob]) -> dict[str, Knob]:
    """Compiling takes memory from the cache, so a built-in space that chooses the graphs may also forgo it."""
    if knobs.GRAPH_MODE not in listed or listed[knobs.GRAPH_MODE].asked or knobs.COMPILE_MODE in listed:
        return listed
    when = {name: (value,) for name, value in knobs.UNCOMPILED.items() if name != knobs.COMPILE_MODE}
    return listed | {knobs.COMPILE_MODE: Knob(name=knobs.COMPILE_MODE, values=(None, 0), when=when)}


def _with_share_for_headroom(problem: Problem) -> Problem:
    """The usual memory shares may all be too high to leave it."""
    knob, highest = problem.space.knobs.get(knobs.SHARE), math.floor(highest_share(problem) * 100) / 100
    if highest < 0.05:
        raise InputError(f"--headroom {problem.objective.headroom / GIB:.1f}GiB leaves nothing of the GPU. Lower it.")
    if knob is None or knob.asked:
        return problem
    shares = {*(share for share in knob.values if share and share < highest), highest, round(highest - 0.02, 2)}
    listed = problem.space.knobs | {knobs.SHARE: knob.but(values=tuple(sorted(shares)))}
    return problem.but(space=problem.space.but(knobs=listed))


def narrowest_trial(problem: Problem) -> int:
    return min(problem.gpus({knobs.TENSOR_PARALLEL: degree}) for degree in problem.choices(knobs.TENSOR_PARALLEL, {}))
