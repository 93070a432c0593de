"""Optuna's part in proposing: its TPE draws starting points that no neighbourhood of the leader holds."""

import random
from collections.abc import Sequence
from typing import Literal

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from autotune.engine.deployment import Settings
from autotune.search.history import Trial
from autotune.search.problem import Problem
from autotune.search.space import value_text

optuna.logging.set_verbosity(optuna.logging.WARNING)

_CRASH_VIOLATION = 100.0
_RANDOM_DRAWS = 24
_MOST_TRIALS = 80


def distributions(problem: Problem) -> dict[str, BaseDistribution]:
    """Each knob's values as text, with "other" for one that a repair or the baseline brought."""
    knobs = problem.space.knobs.items()
    return {name: CategoricalDistribution([*map(value_text, knob.values), "other"]) for name, knob in knobs}


def optuna_trial(problem: Problem, trial: Trial, user_attrs: dict[str, object] | None = None) -> FrozenTrial:
    """A crash is PRUNED with a large violation, since TPE never sees a trial that is FAIL."""
    params = {}
    for name, knob in problem.space.knobs.items():
        held = problem.holds(name, trial.settings)
        params[name] = value_text(knob.values[knob.values.index(held)]) if held in knob.values else "other"
    return create_trial(
        state=TrialState.PRUNED if trial.score is None else TrialState.COMPLETE,
        value=trial.score,
        params=params,
        distributions=distributions(problem),
        user_attrs=user_attrs,
        constraints=trial.violations | ({"boots": _CRASH_VIOLATION} if trial.failure else {}),
    )


def direction(problem: Problem) -> Literal["minimize", "maximize"]:
    return "minimize" if problem.objective.name == "latency" else "maximize"


def draw(problem: Problem, leaders: Sequence[Trial], trials: Sequence[Trial], salt: int) -> list[Settings]:
    """One draw from TPE, which has seen the best and the latest trials, and some at random."""
    seed = random.Random(f"{problem.seed}-{salt}")  # The same seed would repeat the same draws.
    sampler = optuna.samplers.TPESampler(seed=seed.randrange(2**31), n_startup_trials=4)
    study = optuna.create_study(direction=direction(problem), sampler=sampler)
    known = {trial.number: trial for trial in [*leaders[: _MOST_TRIALS // 4], *trials[-_MOST_TRIALS * 3 // 4 :]]}
    study.add_trials(optuna_trial(problem, trial) for trial in known.values())
    params, knobs = study.ask(distributions(problem)).params, problem.space.knobs
    drawn = {name: value for name, knob in knobs.items() for value in knob.values if value_text(value) == params[name]}
    return [drawn, *({name: seed.choice(knob.values) for name, knob in knobs.items()} for _ in range(_RANDOM_DRAWS))]
