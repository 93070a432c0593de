"""The posterior of a study that looks for the longest context, where the memory model predicts the gain."""

import math
from collections.abc import Sequence

import numpy as np

from autotune import priors
from autotune.engine import knobs
from autotune.engine.kernels import is_quantized_kv
from autotune.engine.shape import Shape
from autotune.search.added_knobs import SMALLER_CACHES
from autotune.search.cut import is_lossy
from autotune.search.history import Trial
from autotune.search.models.features import Features
from autotune.search.models.posterior import Posterior
from autotune.search.models.surrogate import TIE, Array, chance_above_zero, expected_gain
from autotune.search.objectives.context import Context
from autotune.search.starts import USEFUL_SEQS, USEFUL_STEP, starting_points

_PRICE_OF_A_HALVING = 0.025
"""The context that each halving must bring: of the requests at once, or of the step, below what is useful."""
_IN_VAIN = 0.1
"""The share of its gain that is left to a candidate that would reach as far with useful batch limits and compiled."""
_PRICE_OF_A_LOSS = 0.05
_PRICE_OF_SPEED, _FREE_SLOWDOWN = 0.15, 0.1
"""Half the speed must bring about 9% more context. A tenth less is within the noise."""


class ContextPosterior(Posterior):
    """The posterior that ranks by the context, less the price of what a setting gives up."""

    def _merit(self, trial: Trial) -> float:
        return self._objective.merit(trial) - self._price_of(trial)

    def _expected_merit(self, shape: Shape) -> float:
        return math.log(max(self.context(shape), 1)) - self._price(shape, 0)

    def _price_of(self, trial: Trial) -> float:
        assert self.history.reference
        return self._price(self.features_of(trial).shape, self.speed(trial) - self.speed(self.history.reference))

    def _price(self, shape: Shape, speed: float) -> float:
        """The logarithm of the context that a shape must gain. `speed` is its own over the baseline's, likewise."""
        assert self.history.reference
        own = self.features_of(self.history.reference).shape
        useful = self._with_useful_limits(shape)
        halvings = math.log2(useful.seqs / shape.seqs * useful.tokens / shape.tokens)
        changes = dict(shape.others - own.others) | (
            {knobs.KV_DTYPE: shape.kv_dtype} if shape.kv_dtype != own.kv_dtype else {}
        )
        lossy = is_lossy(changes, {}, self.problem.deployment)
        return (
            _PRICE_OF_A_HALVING * halvings
            + _PRICE_OF_A_LOSS * lossy
            + _PRICE_OF_SPEED * max(-speed - _FREE_SLOWDOWN, 0)
        )

    def _with_useful_limits(self, shape: Shape) -> Shape:
        own = self.problem.limits({})
        seqs, tokens = min(own.seqs, USEFUL_SEQS), min(own.tokens, USEFUL_STEP)
        return shape._replace(seqs=max(shape.seqs, seqs), tokens=max(shape.tokens, tokens))

    def _gives_up_in_vain(self, shape: Shape) -> bool:
        """Whether the shape would do as well with useful batch limits, and compiled if the baseline is."""
        assert self.history.reference
        compiled = shape.compiled or self.features_of(self.history.reference).shape.compiled
        whole = self._with_useful_limits(shape)._replace(compiled=compiled)
        return whole != shape and self._expected_merit(whole) >= self._expected_merit(shape)

    def _in_score(self, points: Sequence[Features], in_speed: Array) -> Array:
        assert isinstance(self._objective, Context)
        leader, reference = self.ranked[0], self.history.reference
        assert reference
        mean, spread = self.ahead(points, of=reference)
        fast_enough = chance_above_zero(mean - math.log(self._objective.min_speed or 1e-9), spread)
        spared = self._price_of(leader) - np.array([self._price(p.shape, m) for p, m in zip(points, mean, strict=True)])
        longest = self.problem.deployment.checkpoint.max_length
        if leader.status == "complete" and 0 < longest <= (leader.context or 0):
            # The context is reached, so what is left to gain is speed, and whatever was given up for nothing.
            holds = [self._chance_to_reach(point.shape, longest) for point in points]
            gain = np.maximum(in_speed * (spared > -TIE) + spared, 0) * holds
        else:
            contexts = np.array([max(self.context(point.shape), 1) for point in points], dtype=float)
            longer = np.log(contexts) - (math.log(self._reach(leader)) if leader.status == "complete" else 0)
            error = priors.CAPACITY_ERROR if self.memory.trusted else priors.ADVISORY_CAPACITY_ERROR
            gain = expected_gain(longer + spared - TIE, np.full(len(points), error))
            # A lean launch is quick to boot, which would outweigh its price wherever much context is to be won.
            gain *= [_IN_VAIN if self._gives_up_in_vain(point.shape) else 1 for point in points]
        if not self._needs_fewer_bits():
            held = self.features_of(leader).shape.kv_dtype
            gain *= [point.shape.kv_dtype == held or point.shape.kv_dtype not in SMALLER_CACHES for point in points]
        return np.asarray(gain * fast_enough)

    def _chance_to_reach(self, shape: Shape, context: int) -> float:
        """The chance that a shape holds the context. Until it is seen, compiling may take no memory."""
        tokens = self._objective.cache_for(context)
        return max(
            self.memory.chance_to_hold(shape, tokens), 0.5 * ((self.memory.capacity_at_best(shape) or 0) >= tokens)
        )

    def _needs_fewer_bits(self) -> bool:
        """Whether a smaller cache type is worth trying: one of 8 bits has been tried, and falls short."""
        problem, leader = self.problem, self.ranked[0]
        shape, longest = problem.deployment.shape, problem.deployment.checkpoint.max_length or math.inf
        if (leader.context or 0) >= longest:
            return False
        tried = [t for t in self.history.judged() if _has_8_bits(shape(t.settings).kv_dtype)]
        if not (served := [trial for trial in tried if trial.status == "complete"]):
            return bool(tried) or not any(map(_has_8_bits, problem.choices(knobs.KV_DTYPE, {})))
        cache = {knobs.KV_DTYPE: shape(served[0].settings).kv_dtype, knobs.LENGTH: knobs.AUTO}
        leanest = starting_points(problem, leader.settings | cache)
        return all(self.context(shape(settings)) < longest for settings in leanest)

    def _reach(self, trial: Trial) -> int:
        """The trial's context as a candidate's is reckoned. vLLM fits whole blocks, so its own figure can be lower."""
        assert trial.boot is not None
        boot, context = self.history.boots[trial.boot], trial.context or 1
        shape = self.problem.deployment.shape(boot.proposal.booted)
        fitted = not shape.length and boot.facts.max_model_len == context
        return max(context, self.context(shape)) if fitted else context


def _has_8_bits(kv_dtype: str | None) -> bool:
    return is_quantized_kv(kv_dtype or knobs.AUTO) and kv_dtype not in SMALLER_CACHES
