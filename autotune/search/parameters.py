"""Settings and outcomes in Optuna's terms: parameters, distributions, states and constraints."""

from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from autotune.engine.knobs import Settings
from autotune.search.history import Trial
from autotune.search.problem import Problem
from autotune.search.space import Knob, value_text

optuna.logging.set_verbosity(optuna.logging.WARNING)

_CRASH_VIOLATION = 100.0
_LOG_SCALE_RATIO = 16


class Parameters(NamedTuple):
    values: dict[str, Any]
    distributions: dict[str, BaseDistribution]


def as_parameters(problem: Problem, settings: Settings) -> Parameters:
    """A knob whose values are numbers is numeric, and is left out where it holds no number. Any other is text."""
    values, distributions = _as_text(problem, settings)
    for name, knob in problem.space.knobs.items():
        if numbers := numbers_of(knob):
            del values[name], distributions[name]
            whole, held = all(type(n) is int for n in numbers), problem.in_force(name, settings)
            log = 0 < min(numbers) * _LOG_SCALE_RATIO <= max(numbers)
            if (type(held) is int or (type(held) is float and not whole)) and (held > 0 or not log):
                # The baseline or a repair may lie outside the listed values.
                low, high = min(*numbers, held), max(*numbers, held)
                values[name] = held
                distributions[name] = (
                    IntDistribution(int(low), int(high), log) if whole else FloatDistribution(low, high, log)
                )
    return Parameters(values, distributions)


def _as_text(problem: Problem, settings: Settings) -> Parameters:
    """Each knob's value as text, with "other" for one that the baseline or a repair brought."""
    text = Parameters({}, {})
    for name, knob in problem.space.knobs.items():
        held = problem.holds(name, settings)
        text.values[name] = value_text(knob.values[knob.values.index(held)]) if held in knob.values else "other"
        text.distributions[name] = CategoricalDistribution([*map(value_text, knob.values), "other"])
    return text


def numbers_of(knob: Knob) -> list[Any]:
    """The knob's values other than the default, if they are all numbers."""
    listed = [value for value in knob.values if value is not None]
    return listed if all(type(value) in (int, float) for value in listed) else []


def state_of(trial: Trial) -> TrialState:
    """A trial's state in Optuna. A crash is PRUNED and not FAIL, since samplers learn nothing from FAIL."""
    return TrialState.PRUNED if trial.score is None else TrialState.COMPLETE


def constraints_of(trial: Trial) -> dict[str, float]:
    return trial.violations | ({"boots": _CRASH_VIOLATION} if trial.failure else {})


def frozen_trial(trial: Trial, parameters: Parameters, user_attrs: dict[str, Any] | None = None) -> FrozenTrial:
    return create_trial(
        state=state_of(trial),
        value=trial.score,
        params=parameters.values,
        distributions=parameters.distributions,
        user_attrs=user_attrs,
        constraints=constraints_of(trial),
    )
