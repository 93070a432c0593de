"""What the trials say beyond who won."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.report.result import Result
from autotune.search.history import Trial
from autotune.units import GIB

Point = TypeVar("Point")


def pareto_front(points: Iterable[Point], merits: Callable[[Point], tuple[float, float]]) -> list[Point]:
    """The points that no other beats on both merits, from the best on the first to the best on the second."""
    front: list[Point] = []
    for point in sorted(points, key=merits, reverse=True):
        if not front or merits(point)[1] > merits(front[-1])[1]:
            front.append(point)
    return front


def limits_grid(result: Result, best: Trial) -> dict[tuple[int, int], Trial]:
    """The trials that share the winner's other settings, by seqs and batched tokens."""

    def others(trial: Trial) -> Settings:
        # The graph size and a fitted length follow the limits.
        apart = (name for name in trial.settings if name not in (knobs.GRAPH_SIZE, knobs.LENGTH))
        return {name: trial.settings[name] for name in apart if not knobs.spec_of(name).live}

    alike = [trial for trial in result.history.trials if others(trial) == others(best)]
    return {result.problem.limits(trial.settings)[:2]: trial for trial in [*alike, best]}


def memory_use(result: Result, trial: Trial) -> dict[str, float]:
    """The GiB of one GPU by use, as the boot's log and NVML gave them."""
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
