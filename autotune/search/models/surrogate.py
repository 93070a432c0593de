"""The surrogate: a Gaussian process over the logarithm of speed.

It is mostly additive, so what one boot shows about the batch limits carries over to every kernel, and
the reverse. Optuna's own Gaussian process would need torch, and cannot be given a prior mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune import priors
from autotune.engine import knobs

if TYPE_CHECKING:
    from autotune.search.models.features import Features

Array = NDArray[np.float64]

TIE = 0.015
"""Settings whose logarithms are closer than this are taken as equal."""
_LEVEL_SPREAD = 3.0
"""It is so wide that the first observation alone sets the level."""
_SMALLEST_GRAPH = 64

_erf = np.vectorize(math.erf, otypes=[float])


@dataclass(frozen=True)
class Observation:
    point: "Features"
    value: float
    noise: float
    boot: int


class Prediction(NamedTuple):
    mean: Array
    spread: Array


class _Encoded(NamedTuple):
    """Points as arrays, with a row for each."""

    choices: Array
    sizes: Array
    guesses: Array

    def last(self) -> "_Encoded":
        return _Encoded(*(array[-1:] for array in self))


class Surrogate:
    def __init__(
        self, choice_knobs: Sequence[str], observations: Sequence[Observation], boot_noise: float, under_slo: bool
    ) -> None:
        self._choice_variance = np.array([knobs.spec_of(name).spread for name in choice_knobs]) ** 2
        sizes = [priors.RUNNING_SPREAD, priors.ADMITTED_SPREAD, priors.STEP_SPREAD, priors.GRAPH_SIZE_SPREAD]
        self._size_variance = (np.array(sizes) * (priors.SPREAD_UNDER_SLO if under_slo else 1)) ** 2
        self._codes: dict[str, int] = {}
        self._seen = self._encode([observation.point for observation in observations])
        boots = np.array([observation.boot for observation in observations])
        residuals = np.array([observation.value for observation in observations]) - self._seen.guesses.sum(axis=1)
        self._level = residuals[0]
        noise = boot_noise**2 * (boots[:, None] == boots) + np.diag([seen.noise**2 for seen in observations])
        self._inverse = np.linalg.inv(self._covariance(self._seen, self._seen) + noise)
        self._weights = self._inverse @ (residuals - self._level)

    def predict(self, points: Sequence["Features"], beside: "Features | None" = None) -> Prediction:
        """With `beside`, it predicts the difference to that point, in which shared doubt cancels."""
        encoded = self._encode([*points, beside] if beside else points)
        cross = self._covariance(encoded, self._seen)
        mean = self._level + encoded.guesses.sum(axis=1) + cross @ self._weights
        fixed = self._choice_variance.sum() + self._size_variance.sum() + priors.INTERACTION_SPREAD**2
        variance = _LEVEL_SPREAD**2 + fixed + priors.GUESS_SPREAD**2 * (encoded.guesses**2).sum(axis=1)
        if beside:
            variance = variance + variance[-1] - 2 * self._covariance(encoded, encoded.last())[:, 0]
            mean, cross = mean - mean[-1], cross - cross[-1]
        variance = variance - ((cross @ self._inverse) * cross).sum(axis=1)
        return Prediction(mean[: len(points)], np.sqrt(np.maximum(variance, 1e-10))[: len(points)])

    def _encode(self, points: Sequence["Features"]) -> _Encoded:
        codes = [[self._codes.setdefault(choice, len(self._codes)) for choice in point.choices] for point in points]
        reached = (point.sizes for point in points)
        sizes = np.log2([[s.running, s.admitted, s.step, max(s.prefill_graphs, _SMALLEST_GRAPH)] for s in reached])
        scales = [*[priors.BATCH_LENGTH_SCALE] * 2, priors.STEP_LENGTH_SCALE, priors.GRAPH_SIZE_LENGTH_SCALE]
        return _Encoded(np.array(codes, dtype=float), sizes / scales, np.array([point.guesses for point in points]))

    def _covariance(self, ours: _Encoded, theirs: _Encoded) -> Array:
        same = ours.choices[:, None, :] == theirs.choices
        near = np.exp(-0.5 * (ours.sizes[:, None, :] - theirs.sizes) ** 2)
        interaction = near.prod(axis=2) * 0.5 ** (~same).sum(axis=2)
        additive = same @ self._choice_variance + near @ self._size_variance
        guessed = priors.GUESS_SPREAD**2 * ours.guesses @ theirs.guesses.T
        return np.asarray(_LEVEL_SPREAD**2 + additive + priors.INTERACTION_SPREAD**2 * interaction + guessed)


def chance_above_zero(mean: Array, spread: Array) -> Array:
    return np.asarray(0.5 * (1 + _erf(mean / spread / math.sqrt(2))))


def expected_gain(mean: Array, spread: Array) -> Array:
    """The expectation of the positive part of a normal variable, which is the expected improvement."""
    density = np.exp(-0.5 * (mean / spread) ** 2) / math.sqrt(2 * math.pi)
    return np.asarray(np.maximum(mean * chance_above_zero(mean, spread) + spread * density, 0))
