"""The figures by which studies of different checkpoints are set against each other."""

import math

from autotune.measure.quality import Quality, measure_quality, why_diverged, why_garbled
from autotune.measure.statistics import Gain, Speeds, estimate_gain
from autotune.search.history import Trial
from autotune.study.decisions.findings import Contender
from autotune.study.state import State

CLOSE = 0.06
"""The logarithm of the lead that noise and a busy host may explain."""


def level_of(state: State, trial: Trial) -> float:
    """The logarithm of a trial's figure, where more is better. One that misses a limit has none."""
    objective = state.problem.objective
    if trial.status != "complete":
        return -math.inf
    if not objective.scores_workload:
        return objective.merit(trial)
    loads = [load for boot in state.history.proofs(trial) for load in boot.measurements] or list(trial.measurements)
    return math.log(objective.mean_speed(loads, state.problem.gpus(trial.settings)))


def unchecked_finalist(state: State) -> Trial | None:
    """The trial that led a study's search, if there was no time to check it and the baseline has therefore stayed."""
    verdict = state.progress.verdict
    if verdict and verdict.reason is None and verdict.finalist and verdict.finalist.safety == "unchecked":
        return state.history.trials[verdict.finalist.trial]
    return None


def text_ratio(state: State, first: State) -> float:
    """How many times the first study's tokens this one takes for the same text, where its score counts tokens."""
    ours, theirs = state.calibration.text_tokens, first.calibration.text_tokens
    return ours / theirs if ours and theirs and state.problem.objective.unit.startswith("tok") else 1


def quality_against(state: State, first: State) -> Quality | None:
    """The answers of this study's own launch against those of the first's. None where they cannot be compared."""
    ours, theirs = state.calibration.reference, first.calibration.reference
    if not (ours and theirs and first.calibration.checks_output) or ours.tokenizer != theirs.tokenizer:
        return None
    quality = measure_quality(theirs, ours)
    return quality if quality.divergences else None


def why_unfit(state: State, first: State) -> str:
    """Why a checkpoint cannot win, whatever its speed: its answers are garbage, or beyond the user's --max-kl."""
    answers, most = state.calibration.reference, state.problem.objective.max_kl
    if answers and not answers.error and (garbled := why_garbled(answers)):
        return f"{garbled}."
    other_weights = not state.problem.deployment.has_weights_of(first.problem.deployment)
    quality = quality_against(state, first) if most and other_weights else None
    return why_diverged(quality, most, lossy=True) if most and quality else ""


def gain_between(ours: Contender, theirs: Contender) -> Gain | None:
    """One study's launch over another's, by the boots that they had in turn. None until each has had one."""
    if not (ours.boots and theirs.boots):
        return None
    objective, ratio = ours.state.problem.objective, text_ratio(ours.state, theirs.state)
    speeds: Speeds = [[speed / ratio for speed in boot] for boot in ours.speeds(objective, ours.boots)]
    return estimate_gain(speeds, theirs.speeds(objective, theirs.boots))
