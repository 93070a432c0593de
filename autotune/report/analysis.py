"""What the trials say beyond who won."""

import itertools
from collections.abc import Callable, Iterable
from statistics import geometric_mean
from typing import NamedTuple, TypeVar

from autotune.engine import deployment as knobs
from autotune.report.result import Result
from autotune.search.history import Trial
from autotune.search.space import value_text
from autotune.units import GIB

_LARGEST_GROUP = 3
Point = TypeVar("Point")


class Contribution(NamedTuple):
    knobs: tuple[str, ...]
    """More than one where the changes were never measured apart."""
    ratio: float
    """Of the scores with and without them."""
    pairs: int


def contributions(result: Result, best: Trial, reference: Trial) -> list[Contribution]:
    """Each change of the winner, from pairs of trials that differ in as little as possible. Nothing is modelled."""
    problem, measured = result.problem, [trial for trial in result.history.trials if trial.score]
    names = sorted({name for trial in measured for name in trial.settings})
    if result.objective.name == "context":
        names = [name for name in names if name != knobs.LENGTH]

    def held(trial: Trial, name: str) -> str:
        if name == knobs.GRAPH_SIZE and result.deployment.value(trial.settings, name) is None:
            # The default size, written out, is the same setting.
            return str(result.deployment.default_graph_size(trial.settings, problem.limits(trial.settings).seqs))
        return value_text(problem.holds(name, trial.settings))

    scores = {tuple(held(trial, name) for name in names): trial.score or 0 for trial in measured}
    before, after = (tuple(held(trial, name) for name in names) for trial in (reference, best))
    changed = [index for index in range(len(names)) if before[index] != after[index]]

    def ratios(group: tuple[int, ...]) -> list[float]:
        having = (values for values in scores if all(values[index] == after[index] for index in group))
        twins = ((v, tuple(before[i] if i in group else own for i, own in enumerate(v))) for v in having)
        return [scores[values] / scores[twin] for values, twin in twins if twin in scores]

    # The baseline and the winner are always a pair, so every change is in some group.
    sizes = (size for size in range(1, len(changed) + 1) if size <= _LARGEST_GROUP or size == len(changed))
    found, explained = [], set[int]()
    for group in (group for size in sizes for group in itertools.combinations(changed, size)):
        if not explained.issuperset(group) and (seen := ratios(group)):
            found.append(Contribution(tuple(names[index] for index in group), geometric_mean(seen), len(seen)))
            explained.update(group)
    return found


def pareto_front(points: Iterable[Point], merits: Callable[[Point], tuple[float, float]]) -> list[Point]:
    """The points that no other beats on both merits, from the best on the first to the best on the second."""
    front: list[Point] = []
    for point in sorted(points, key=merits, reverse=True):
        if not front or merits(point)[1] > merits(front[-1])[1]:
            front.append(point)
    return front


def context_tradeoff(result: Result) -> list[Trial]:
    measured = (trial for trial in result.history.trials if trial.score)
    return pareto_front(measured, lambda trial: (trial.context or 0, result.figures(trial).single_stream or 0))


def limits_grid(result: Result, best: Trial) -> dict[tuple[int, int], Trial]:
    """By seqs and batched tokens, the trials that share the winner's other settings."""

    def others(trial: Trial) -> knobs.Settings:
        with_limits = (knobs.SEQS, knobs.TOKENS, knobs.GRAPH_SIZE, knobs.LENGTH)  # The last two follow the limits.
        return {name: value for name, value in trial.settings.items() if name not in with_limits}

    alike = [trial for trial in result.history.trials if others(trial) == others(best)]
    return {result.problem.limits(trial.settings): trial for trial in [*alike, best]}


def memory_use(result: Result, trial: Trial) -> dict[str, float]:
    """GiB on one GPU, as the boot's log and NVML gave them."""
    proofs = result.proofs(trial)
    facts = proofs[0].facts if proofs else result.history.facts(trial)
    parts = {
        "weights": facts.weights_gib,
        "KV cache": result.deployment.shape(trial.settings).kv_bytes / GIB or facts.kv_available_gib,
        "activations": facts.activation_gib,
        "CUDA graphs": facts.graph_gib,
    }
    known = {name: gib or 0 for name, gib in parts.items()}
    if (free := result.figures(trial).free_bytes) is not None:
        total = result.deployment.gpus[0].total_bytes
        known |= {"other": max((total - free) / GIB - sum(known.values()), 0), "free": free / GIB}
    return known
