"""`--sampler tpe`, `random` and `grid`: they draw points of the space, and skip those that the rules exclude."""

import itertools
import math
import random
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.engine.knobs import Settings
from autotune.search.candidates import Admission, recent_repairs
from autotune.search.history import Trial
from autotune.search.parameters import Parameters, frozen_trial, numbers_of
from autotune.search.problem import Problem
from autotune.search.samplers.base import Sampler
from autotune.search.search import Candidate
from autotune.search.space import Knob, value_text

_GAIN = 0.02
"""The gain credited to each point: enough to be worth a boot, and too little to take time from confirming."""
_WANTED = 4
"""The number of candidates to find, since the first may be too wide for the free GPUs or too slow for the budget."""
_MOST_DRAWS, _MOST_GRID_POINTS = 32, 20_000
_MOST_TRIALS = 200


class DrawingSampler(Sampler):
    @abstractmethod
    def draws(self) -> Iterator[Settings]: ...

    def find_candidates(self) -> list[Candidate]:
        """Repairs come first. Where the draws keep hitting tried or excluded points, the grid finds those left."""
        search, problem, admission = self.search, self.search.problem, Admission(self.search)
        # What made the launch boot at all is kept, unless a knob of the space replaces it.
        assert search.history.reference
        base = search.history.reference.settings
        drawn = (problem.tidy(base | point) for point in itertools.chain(self.draws(), _grid(problem)))
        # A screened trial may carry another graph size, and has covered its point of the space all the same.
        covered = {_point(problem, trial.settings) for trial in search.history.trials if not trial.failure}
        fresh = (settings for settings in drawn if _point(problem, settings) not in covered)
        offered = itertools.chain(recent_repairs(search, search.posterior.ranked[0].settings), fresh)
        admitted = (candidate for settings in offered for candidate in admission.admit([settings]))
        return [replace(candidate, gain=_GAIN, priority=_GAIN) for candidate in itertools.islice(admitted, _WANTED)]

    def seed(self) -> int:
        """A seed that differs for each proposal, since the same one would repeat the same draws."""
        return random.Random(f"{self.search.problem.seed}-{len(self.search.history.boots)}").randrange(2**31)

    def ask(self, sampler: optuna.samplers.BaseSampler, trials: list[Trial]) -> Iterator[Settings]:
        """Draws from one of Optuna's samplers. It sees a knob as positions in its list, so it keeps to the list."""
        problem = self.search.problem
        listed = {name: _in_order(knob) for name, knob in problem.space.knobs.items()}
        space = {name: _positions(knob) for name, knob in problem.space.knobs.items()}
        study = optuna.create_study(direction=problem.objective.direction, sampler=sampler)
        for trial in trials:
            at = {name: values.index(problem.nearest(name, trial.settings)) for name, values in listed.items()}
            study.add_trial(frozen_trial(trial, Parameters(at, space)))
        for _ in range(_MOST_DRAWS):
            yield {name: listed[name][position] for name, position in study.ask(space).params.items()}


class TpeSampler(DrawingSampler):
    def draws(self) -> Iterator[Settings]:
        trials, best = self.search.history.judged(), self.search.posterior.ranked[: _MOST_TRIALS // 4]
        known = {trial.number: trial for trial in [*best, *trials[-_MOST_TRIALS * 3 // 4 :]]}
        return self.ask(optuna.samplers.TPESampler(seed=self.seed()), list(known.values()))


class RandomSampler(DrawingSampler):
    def draws(self) -> Iterator[Settings]:
        return self.ask(optuna.samplers.RandomSampler(seed=self.seed()), [])


class GridSampler(DrawingSampler):
    screening_credit: ClassVar[float] = _GAIN

    def draws(self) -> Iterator[Settings]:
        return iter(())


def _grid(problem: Problem) -> Iterator[Settings]:
    """The points of the space, in an order that spreads them. Optuna's own grid would list millions in memory."""
    listed = problem.space.knobs
    size = math.prod(len(knob.values) for knob in listed.values())
    stride = next(n for n in itertools.count(size * 618 // 1000) if math.gcd(n, size) == 1)
    for step in range(min(size, _MOST_GRID_POINTS)):
        rest, point = (problem.seed + step * stride) % size, {}
        for name, knob in listed.items():
            rest, position = divmod(rest, len(knob.values))
            point[name] = knob.values[position]
        yield point


def _point(problem: Problem, settings: Settings) -> tuple[str, ...]:
    return tuple(value_text(problem.holds(name, settings)) for name in problem.space.knobs)


def _in_order(knob: Knob) -> list[Any]:
    return sorted(knob.values) if numbers_of(knob) and None not in knob.values else list(knob.values)


def _positions(knob: Knob) -> BaseDistribution:
    ordered = numbers_of(knob) and None not in knob.values
    return IntDistribution(0, len(knob.values) - 1) if ordered else CategoricalDistribution(range(len(knob.values)))
