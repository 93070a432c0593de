"""The surrogate: a Gaussian process over the logarithm of speed.

It is mostly additive, so what one boot shows about the batch limits carries over to every kernel, and
the reverse. Optuna's own Gaussian process would need torch, and cannot be given a prior mean.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from autotune import priors
from autotune.engine import knobs
from autotune.measure.statistics import SMALLEST_GAIN

with mock.patch.dict(os.environ):  # The import sets a variable, which trials would inherit and exports repeat.
    from threadpoolctl import ThreadpoolController

if TYPE_CHECKING:
    from autotune.search.models.features import Features

Array = NDArray[np.float64]

TIE = 0.015
"""Settings whose logarithms are closer than this are taken as equal."""
_LEVEL_SPREAD = 3.0
"""The prior spread of the overall speed. It is so wide that the first observation alone sets the level."""
_HOPELESS = -0.3
"""The lag behind the leader, by the likeliest fit, beyond which a chance of a gain is an artefact of wide tails."""
_BLAS = ThreadpoolController()
"""It is held to one thread. More gain nothing on matrices so small, and spin on the cores of the server under test."""
_BOOTS_ON_TRUST = 3
"""A short study has no boot to spend on doubting the guesses."""
_LEAST_ODDS = 0.005
_OF_DRAFTS = 2
"""The number of guesses that are about a drafter. Its cost stays whatever the other guesses are worth."""


@dataclass(frozen=True)
class Observation:
    point: "Features"
    value: float
    noise: float
    boot: int


class Prediction(NamedTuple):
    mean: Array
    spread: Array


class Improvement(NamedTuple):
    expected: Array
    priority: Array
    """What it counts for in the order of boots. For a speed, that is the part that one boot can show."""


class _Encoded(NamedTuple):
    """Points as arrays, with a row for each."""

    choices: Array
    sizes: Array
    guesses: Array
    graphed: Array
    doubts: Array
    known: Array
    """The part of the mean that holds under every hypothesis."""
    correlation: Array

    @property
    def guessed(self) -> Array:
        """The sum of the guesses that hold or fail together."""
        return np.asarray(self.guesses[:, _OF_DRAFTS:].sum(axis=1))

    def last(self) -> "_Encoded":
        return _Encoded(*(array[-1:] for array in self))


@dataclass(frozen=True)
class _Hypothesis:
    """How far the prior guesses hold on this machine. The observations weigh several against each other."""

    chance: float
    weight: float
    """The guesses enter the mean with this factor."""
    each_spread: float
    shared_spread: float
    """The factor of each guess is uncertain, and so is one that they all share."""
    choice_variance: Array
    size_variance: Array
    graphs_variance: float = 0
    """The variance for all that CUDA graphs bring.

    Without it, their gain would be credited to the kernels beside them.
    """
    local_variance: float = 0
    """The variance for what holds only near a point. Without it, a gain credited to the wrong knob would stay so."""


def _hypotheses(choice_knobs: Sequence[str]) -> list[_Hypothesis]:
    choices = np.array([knobs.spec_of(name).spread for name in choice_knobs])
    admitted, depth = priors.MINOR_KNOB_SPREAD, priors.KNOB_SPREAD
    sizes = np.array([priors.RUNNING_SPREAD, admitted, priors.STEP_SPREAD, priors.GRAPH_SIZE_SPREAD, depth])
    wide_sizes = sizes * priors.UNGUIDED_SIZE_FACTOR
    wide_choices = np.maximum(choices, priors.SURPRISING_SPREAD)
    usual = 1 - priors.BATCH_CLIFF - priors.CHOICES_SURPRISE - priors.GUESSES_FAIL
    return [
        _Hypothesis(usual, 1, priors.GUESS_SPREAD, 0, choices**2, sizes**2),
        _Hypothesis(
            priors.CHOICES_SURPRISE,
            1,
            priors.GUESS_SPREAD,
            0,
            wide_choices**2,
            sizes**2,
            local_variance=priors.SURPRISING_LOCAL_SPREAD**2,
        ),
        _Hypothesis(priors.BATCH_CLIFF, 1, priors.GUESS_SPREAD, 0, choices**2, np.r_[wide_sizes[:1], sizes[1:]] ** 2),
        _Hypothesis(
            priors.GUESSES_FAIL,
            0,
            priors.GUESS_SPREAD,
            1,
            wide_choices**2,
            wide_sizes**2,
            priors.UNGUIDED_GRAPHS_SPREAD**2,
            priors.UNGUIDED_LOCAL_SPREAD**2,
        ),
    ]


class _Fit(NamedTuple):
    hypothesis: _Hypothesis
    level: float
    inverse: NDArray[np.floating]
    weights: Array
    log_evidence: float


class Surrogate:
    def __init__(self, choice_knobs: Sequence[str], observations: Sequence[Observation], boot_noise: float) -> None:
        self._codes: dict[str, int] = {}
        self._seen = self._encode([observation.point for observation in observations])
        boots = np.array([observation.boot for observation in observations])
        noise = boot_noise**2 * (boots[:, None] == boots) + np.diag([seen.noise**2 for seen in observations])
        values = np.array([observation.value for observation in observations])
        fits = (self._fitted(hypothesis, values, noise) for hypothesis in _hypotheses(choice_knobs))
        with _BLAS.limit(limits=1):
            self._fits = sorted(fits, key=lambda fit: -fit.log_evidence)
        self._noise_variance = boot_noise**2 + min(seen.noise for seen in observations) ** 2
        self._doubts_guesses = len(set(boots)) >= _BOOTS_ON_TRUST

    def predict(self, points: Sequence["Features"], beside: "Features | None" = None) -> Prediction:
        """The log speed at each point. With `beside`, the difference to that point, in which shared doubt cancels."""
        with _BLAS.limit(limits=1):
            return self._predict(self._fits[0], self._encode([*points, beside] if beside else points), bool(beside))

    def improvement(self, points: Sequence["Features"], on: "Features") -> Improvement:
        """The expected improvement at each point, beyond the least that a change must bring to be exported.

        After the first boots, each hypothesis counts as much as it is likely.
        """
        encoded, fits = self._encode([*points, on]), self._fits if self._doubts_guesses else self._fits[:1]
        odds = [max(math.exp(fit.log_evidence - fits[0].log_evidence), _LEAST_ODDS) for fit in fits]
        with _BLAS.limit(limits=1):
            predictions = [self._predict(fit, encoded, beside_last=True) for fit in fits]
        gains = [
            [expected_gain(mean - SMALLEST_GAIN, doubt) for doubt in (spread, self._resolvable(spread))]
            for mean, spread in predictions
        ]
        return Improvement(*np.average(gains, axis=0, weights=odds) * (predictions[0].mean > _HOPELESS))

    def _resolvable(self, spread: Array) -> Array:
        """The part of a doubt that one more boot can settle."""
        return np.asarray(spread**2 / np.sqrt(spread**2 + self._noise_variance))

    def _predict(self, fit: _Fit, encoded: _Encoded, beside_last: bool) -> Prediction:
        prior, count = fit.hypothesis, len(encoded.sizes) - beside_last
        cross, guessed = _covariance(prior, encoded, self._seen), encoded.guessed
        mean = fit.level + prior.weight * guessed + encoded.known + cross @ fit.weights
        fixed = _LEVEL_SPREAD**2 + priors.INTERACTION_SPREAD**2 + prior.graphs_variance + prior.local_variance
        of_guesses = prior.each_spread**2 * (encoded.guesses**2).sum(axis=1) + (prior.shared_spread * guessed) ** 2
        of_choices = encoded.doubts**2 @ prior.choice_variance
        variance = fixed + of_choices + prior.size_variance.sum() + of_guesses
        if beside_last:
            variance = variance + variance[-1] - 2 * _covariance(prior, encoded, encoded.last())[:, 0]
            mean, cross = mean - mean[-1], cross - cross[-1]
        variance = variance - ((cross @ fit.inverse) * cross).sum(axis=1)
        return Prediction(mean[:count], np.sqrt(np.maximum(variance, 1e-10))[:count])

    def _fitted(self, hypothesis: _Hypothesis, values: Array, noise: Array) -> _Fit:
        residuals = values - hypothesis.weight * self._seen.guessed - self._seen.known
        level, covariance = residuals[0], _covariance(hypothesis, self._seen, self._seen) + noise
        weights = (inverse := np.linalg.inv(covariance)) @ (residuals - level)
        misfit = (residuals - level) @ weights + np.linalg.slogdet(covariance).logabsdet
        return _Fit(hypothesis, level, inverse, weights, math.log(hypothesis.chance) - misfit / 2)

    def _encode(self, points: Sequence["Features"]) -> _Encoded:
        codes = [list(map(self._code, point.choices)) for point in points]
        sizes = np.array([_positions(point, self._code(point.shape.drafter)) for point in points])
        graphed = np.array([point.sizes.decode_graphs >= point.sizes.running for point in points], dtype=float)
        guesses, doubts = np.array([p.guesses for p in points]), np.array([p.doubts for p in points])
        known = np.array([point.surveyed + point.known_gain for point in points]) + guesses[:, :_OF_DRAFTS].sum(axis=1)
        correlation = np.array([point.correlation for point in points], dtype=float)
        return _Encoded(np.array(codes, dtype=float), sizes, guesses, graphed, doubts, known, correlation)

    def _code(self, text: str) -> int:
        return self._codes.setdefault(text, len(self._codes))


def _positions(point: "Features", drafter: int) -> list[float]:
    """The sizes on scales on which the speed stays alike over a distance of about one.

    Each drafter's depths lie far from those of the others, since what a position costs is its own.
    """
    sizes = point.sizes
    return [
        math.log2(sizes.running) / priors.BATCH_LENGTH_SCALE,
        math.log2(sizes.admitted) / priors.BATCH_LENGTH_SCALE,
        math.log2(sizes.step) / priors.STEP_LENGTH_SCALE,
        math.log2(max(sizes.prefill_graphs, priors.LEAST_USEFUL_GRAPH)) / priors.GRAPH_SIZE_LENGTH_SCALE,
        math.log2(1 + sizes.draft_depth) + 20 * drafter,
    ]


def _covariance(prior: _Hypothesis, ours: _Encoded, theirs: _Encoded) -> Array:
    same = ours.choices[:, None, :] == theirs.choices
    near = np.exp(-0.5 * (ours.sizes[:, None, :] - theirs.sizes) ** 2)
    interaction = priors.INTERACTION_SPREAD**2 * near.prod(axis=2) * 0.5 ** (~same).sum(axis=2)
    same_mode = ours.graphed[:, None] == theirs.graphed
    of_choices = (same * ours.doubts[:, None, :] * theirs.doubts) @ prior.choice_variance
    additive = of_choices + near @ prior.size_variance + same_mode * prior.graphs_variance
    if prior.local_variance:
        apart = (~same) @ prior.choice_variance / priors.CHOICE_LENGTH_SCALE**2
        interaction += prior.local_variance * same_mode * near.prod(axis=2) * np.exp(-apart)
    each = prior.each_spread**2 * ours.guesses @ theirs.guesses.T
    shared = prior.shared_spread**2 * np.outer(ours.guessed, theirs.guessed)
    # An earlier study has a level of its own, and the rest of what it saw holds only in part.
    same_study = ours.correlation[:, None] == theirs.correlation
    holds = np.where(same_study, 1, np.outer(ours.correlation, theirs.correlation))
    return np.asarray(_LEVEL_SPREAD**2 * same_study + holds * (additive + interaction + each + shared))


def chance_above_zero(mean: Array, spread: Array) -> Array:
    return np.asarray(ndtr(mean / spread))


def expected_gain(mean: Array, spread: Array) -> Array:
    """The expectation of the positive part of a normal variable, which is the expected improvement."""
    density = np.exp(-0.5 * (mean / spread) ** 2) / math.sqrt(2 * math.pi)
    return np.asarray(np.maximum(mean * chance_above_zero(mean, spread) + spread * density, 0))
