"""What the trials say beyond who won."""

from collections import defaultdict
from statistics import geometric_mean
from typing import NamedTuple

from autotune.engine import deployment as knobs
from autotune.report.result import Result
from autotune.search.history import Trial
from autotune.search.space import value_text
from autotune.units import GIB


class Contribution(NamedTuple):
    knob: str
    ratio: float | None
    """Of the scores with and without the change; None if no pair was measured."""
    pairs: int


def contributions(result: Result, best: Trial, reference: Trial) -> list[Contribution]:
    """Each change of the winner, from pairs of trials that differ in that alone. Nothing is modelled."""
    problem, measured = result.problem, [trial for trial in result.history.trials if trial.score]
    names = sorted({name for trial in measured for name in trial.settings})
    if result.objective.name == "context":
        names = [name for name in names if name != knobs.LENGTH]

    def held(trial: Trial, name: str) -> str:
        if name == knobs.GRAPH_SIZE and result.deployment.value(trial.settings, name) is None:
            # The default size, written out, is the same setting.
            return str(result.deployment.default_graph_size(trial.settings, problem.limits(trial.settings).seqs))
        return value_text(problem.holds(name, trial.settings))

    values = {trial.number: [held(trial, name) for name in names] for trial in measured}
    found = []
    for index, name in enumerate(names):
        before, after = values[reference.number][index], values[best.number][index]
        if before == after:
            continue
        scores: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
        for trial in measured:
            own = values[trial.number]
            scores[(*own[:index], *own[index + 1 :])][own[index]] = trial.score or 0
        ratios = [pair[after] / pair[before] for pair in scores.values() if before in pair and after in pair]
        found.append(Contribution(name, geometric_mean(ratios) if ratios else None, len(ratios)))
    return found


def limits_grid(result: Result, best: Trial) -> dict[tuple[int, int], Trial]:
    """By seqs and batched tokens, the trials that share the winner's other settings."""

    def others(trial: Trial) -> knobs.Settings:
        sizes = (knobs.SEQS, knobs.TOKENS, knobs.GRAPH_SIZE, knobs.LENGTH)
        return {name: value for name, value in trial.settings.items() if name not in sizes}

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
