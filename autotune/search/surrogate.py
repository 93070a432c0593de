"""A Gaussian process over the logarithm of speed.

It is mostly additive, so what one boot shows about the batch limits carries over to every kernel, and
the reverse. Optuna's own Gaussian process would need torch, and cannot be given a first guess.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.engine import deployment as knobs
from autotune.search.effects import Effect

Array = NDArray[np.float64]

# How far a value of each knob is expected to move the speed, as a standard deviation.
_CHOICE_SPREAD = {
    knobs.LINEAR: 0.07,
    knobs.MOE: 0.09,
    knobs.ATTENTION: 0.05,
    knobs.KV_DTYPE: 0.025,
    knobs.GRAPH_MODE: 0.02,
    knobs.EAGER: 0.02,
    knobs.TENSOR_PARALLEL: 0.12,
    knobs.SPECULATION: 0.15,
}
_OTHER_CHOICE_SPREAD = 0.08
_SIZE_SPREAD = np.array([0.06, 0.02, 0.04, 0.008])
_SIZE_REACH = np.array([1.5, 1.5, 2.0, 3.0])
"""Doublings over which the speed stays alike."""
_INTERACTION_SPREAD = 0.018
_GUESS_DOUBT = 0.35
_LEVEL_SPREAD = 3.0

_erf = np.vectorize(math.erf, otypes=[float])


@dataclass(frozen=True)
class Observation:
    effect: Effect
    value: float
    noise: float
    boot: int


class Surrogate:
    def __init__(
        self, choice_knobs: Sequence[str], observations: Sequence[Observation], boot_noise: float, size_doubt: float
    ) -> None:
        """`size_doubt` widens the model where limits on latency make the batch limits matter more."""
        self._choice_variance = np.array([_CHOICE_SPREAD.get(k, _OTHER_CHOICE_SPREAD) for k in choice_knobs]) ** 2
        self._size_variance = (_SIZE_SPREAD * size_doubt) ** 2
        self._codes: dict[str, int] = {}
        self._seen = self._encode([observation.effect for observation in observations])
        self._boots = np.array([observation.boot for observation in observations])
        residuals = np.array([observation.value for observation in observations]) - self._seen[2].sum(axis=1)
        self._level = residuals[0]
        covariance = (
            self._covariance(self._seen)
            + boot_noise**2 * (self._boots[:, None] == self._boots)
            + np.diag([observation.noise**2 for observation in observations])
        )
        self._inverse = np.linalg.inv(covariance)
        self._weights = self._inverse @ (residuals - self._level)

    def predict(self, effects: Sequence[Effect], beside: Effect | None = None) -> tuple[Array, Array]:
        """Mean and standard deviation. With `beside`, of the difference to it, in which shared doubt cancels."""
        encoded = self._encode([*effects, beside] if beside else effects)
        cross = self._covariance(encoded)
        mean = self._level + encoded[2].sum(axis=1) + cross @ self._weights
        fixed = _LEVEL_SPREAD**2 + self._choice_variance.sum() + self._size_variance.sum() + _INTERACTION_SPREAD**2
        variance = fixed + _GUESS_DOUBT**2 * (encoded[2] ** 2).sum(axis=1)
        if beside:
            last = (encoded[0][-1:], encoded[1][-1:], encoded[2][-1:])
            variance = variance + variance[-1] - 2 * self._covariance(encoded, last)[:, 0]
            mean, cross = mean - mean[-1], cross - cross[-1]
        variance = variance - ((cross @ self._inverse) * cross).sum(axis=1)
        return mean[: len(effects)], np.sqrt(np.maximum(variance, 1e-10))[: len(effects)]

    def _encode(self, effects: Sequence[Effect]) -> tuple[Array, Array, Array]:
        codes = [[self._codes.setdefault(choice, len(self._codes)) for choice in effect.choices] for effect in effects]
        sizes = np.array([effect.sizes for effect in effects]) / _SIZE_REACH
        return np.array(codes, dtype=float), sizes, np.array([effect.guesses for effect in effects])

    def _covariance(self, ours: tuple[Array, Array, Array], theirs: tuple[Array, Array, Array] | None = None) -> Array:
        theirs = theirs or self._seen
        same = ours[0][:, None, :] == theirs[0]
        near = np.exp(-0.5 * (ours[1][:, None, :] - theirs[1]) ** 2)
        interaction = near.prod(axis=2) * 0.5 ** (~same).sum(axis=2)
        additive = same @ self._choice_variance + near @ self._size_variance
        guessed = _GUESS_DOUBT**2 * ours[2] @ theirs[2].T
        return np.asarray(_LEVEL_SPREAD**2 + additive + _INTERACTION_SPREAD**2 * interaction + guessed)


def chance_above_zero(mean: Array, spread: Array) -> Array:
    return np.asarray(0.5 * (1 + _erf(mean / spread / math.sqrt(2))))


def expected_gain(mean: Array, spread: Array) -> Array:
    """The expectation of the positive part of a normal variable."""
    density = np.exp(-0.5 * (mean / spread) ** 2) / math.sqrt(2 * math.pi)
    return np.asarray(np.maximum(mean * chance_above_zero(mean, spread) + spread * density, 0))
