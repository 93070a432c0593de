"""The trials of the stored Optuna study: each is asked for when it begins, and told when it ends."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.engine.knobs import Settings
from autotune.search.history import Trial, settings_key
from autotune.search.parameters import Parameters, as_parameters, constraints_of, frozen_trial, state_of
from autotune.search.problem import Problem
from autotune.search.samplers.base import Sampler
from autotune.search.search import Candidate
from autotune.study.storage.database import as_attribute, writing

RECORD, NUMBER = "trial", "number"
"""The names of a trial's attributes: its record, and autotune's number, which counts trials as they end."""


@dataclass(frozen=True)
class AskedTrial:
    settings: Settings
    optuna: optuna.Trial


class OptunaTrials:
    def __init__(self, study: optuna.Study, sampler: Sampler, folder: Path | None) -> None:
        self._study, self._sampler, self._folder = study, sampler, folder
        study.sampler = sampler
        self._for_retry: dict[str, AskedTrial] = {}

    def sample(self, admits: Callable[[Candidate], bool]) -> AskedTrial:
        """Ask the sampler for a trial. It must have a candidate that is admitted."""
        with writing(self._folder):
            self._sampler.admits = admits
            trial = self._study.ask()
            _suggest(trial, as_parameters(self._sampler.search.problem, self._sampler.proposed))
            return AskedTrial(self._sampler.proposed, trial)

    def enqueue(self, settings: Settings) -> AskedTrial:
        """Ask for a trial that no sampler chose: the baseline, a repair, screened limits or a simplified finalist."""
        if kept := self._for_retry.pop(settings_key(settings), None):
            return kept
        with writing(self._folder):
            parameters = as_parameters(self._sampler.search.problem, settings)
            self._study.enqueue_trial(parameters.values)
            return AskedTrial(settings, self._study.ask(parameters.distributions))

    def keep_for_retry(self, asked: AskedTrial) -> None:
        """Keep open a trial whose boot gave no result, so that a retry can answer it."""
        self._for_retry[settings_key(asked.settings)] = asked

    def tell(self, asked: AskedTrial, trial: Trial) -> None:
        """End a trial. It counts from the one transaction that stores its record."""
        with writing(self._folder):
            for name, violation in constraints_of(trial).items():
                asked.optuna.set_constraint(name, violation)
            asked.optuna.set_user_attr(NUMBER, trial.number)
            asked.optuna.set_user_attr(RECORD, as_attribute(trial))
            self._study.tell(asked.optuna, trial.score, state_of(trial))

    def close_unfinished(self) -> None:
        """End the trials that were cut off, or that a killed run left. FAIL says that their settings are not judged."""
        self._for_retry.clear()
        with writing(self._folder):
            for _ in self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
                self._study.ask()
            for frozen in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
                if RECORD in frozen.user_attrs:
                    trial = Trial.model_validate(frozen.user_attrs[RECORD])
                    self._study.tell(frozen.number, trial.score, state_of(trial))
                else:
                    self._study.tell(frozen.number, state=TrialState.FAIL)


def recorded(study: optuna.Study) -> Iterator[tuple[FrozenTrial, Trial]]:
    """The trials that have ended, in the order of autotune's numbers."""
    ended = (frozen for frozen in study.get_trials(deepcopy=False) if RECORD in frozen.user_attrs)
    for frozen in sorted(ended, key=lambda frozen: frozen.user_attrs[RECORD]["number"]):
        yield frozen, Trial.model_validate(frozen.user_attrs[RECORD])


def renumbered(study: optuna.Study, problem: Problem) -> Iterator[FrozenTrial]:
    """Copies of the trials that have ended, in autotune's order, with the parameters that their settings come to."""
    for stored, trial in recorded(study):
        frozen = frozen_trial(trial, as_parameters(problem, trial.settings), stored.user_attrs | {NUMBER: trial.number})
        frozen.datetime_complete = ended = stored.datetime_complete or datetime.now()
        measuring = timedelta(seconds=sum(measurement.seconds for measurement in trial.measurements))
        frozen.datetime_start = min(stored.datetime_start or ended, ended - measuring)
        yield frozen


def _suggest(trial: optuna.Trial, parameters: Parameters) -> None:
    for name, distribution in parameters.distributions.items():
        match distribution:
            case IntDistribution(low=low, high=high, log=log):
                trial.suggest_int(name, low, high, log=log)
            case FloatDistribution(low=low, high=high, log=log):
                trial.suggest_float(name, low, high, log=log)
            case CategoricalDistribution(choices=choices):
                trial.suggest_categorical(name, choices)
