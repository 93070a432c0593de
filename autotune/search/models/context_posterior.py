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
from autotune.search.models.surrogate import TIE, Array, Improvement, chance_above_zero, expected_gain
from autotune.search.objectives.context import Context
from autotune.search.starts import USEFUL_SEQS, USEFUL_STEP, starting_points

_PRICE_OF_A_HALVING = 0.025
"""The context that each halving must bring: of the requests at once, or of the step, below what is useful."""
_WHOLE_CONTEXT = 0.05
"""The worth of reaching the model's own maximum, which is what clients assume."""
_AT_FIRST_TRY = 3 * _WHOLE_CONTEXT
"""The same for a candidate. It is more, since a near miss would take another boot, for which there may be no time."""
_OTHER_ATTENTION = 0.5
"""The share of its priority that is left to a candidate with another attention kernel, which may still free memory."""
_STEEPNESS, _WEIGHT_OF_SPEED = 20, 8
"""A boot may take twice as long for 3.5% more context, or for the same context at 9% more speed."""
_PRICE_OF_A_LOSS = 0.05
_PRICE_OF_SPEED, _FREE_SLOWDOWN = 0.15, 0.1
"""Half the speed must bring about 9% more context. A tenth less is within the noise."""


class ContextPosterior(Posterior):
    """The posterior that ranks by the context, less the price of what a setting gives up."""

    def _merit(self, trial: Trial) -> float:
        return (
            self._objective.merit(trial) + _WHOLE_CONTEXT * self._is_whole(trial.context or 0) - self._price_of(trial)
        )

    def _expected_merit(self, shape: Shape) -> float:
        context = self.context(shape)
        return math.log(max(context, 1)) + _WHOLE_CONTEXT * self._is_whole(context) - self._price(shape, 0)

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

    def gains(self, points: Sequence[Features]) -> Improvement:
        assert isinstance(self._objective, Context)
        leader, reference = self.ranked[0], self.history.reference
        assert reference
        mean, spread = self.ahead(points, of=reference)
        usable = chance_above_zero(mean - math.log(self._objective.min_speed or 1e-9), spread)
        if not self._needs_fewer_bits():
            held = self.features_of(leader).shape.kv_dtype
            usable *= [point.shape.kv_dtype == held or point.shape.kv_dtype not in SMALLER_CACHES for point in points]
        spared = self._price_of(leader) - np.array([self._price(p.shape, m) for p, m in zip(points, mean, strict=True)])
        # An attention kernel that is quicker on the short request may be far slower at depth.
        same = np.array([knobs.ATTENTION not in self.differences(p, self.features_of(leader)) for p in points])
        if leader.status == "complete" and self._is_whole(leader.context or 0):
            # What is left to gain is speed, and whatever was given up for nothing.
            usable *= [self._chance_to_reach(point.shape, leader.context or 0) for point in points]
            parts = (np.maximum(in_speed * same * (spared > -TIE) + spared, 0) for in_speed in super().gains(points))
            return Improvement(*(part * usable for part in parts))
        gain = self._of_longer_context(points, spared) * usable
        # Each trial replaces the last and adds nothing to it, so a quick boot that goes half the way is wasted.
        steep = np.expm1(_STEEPNESS * gain) / _STEEPNESS
        return Improvement(gain, steep * np.exp(_WEIGHT_OF_SPEED * mean) * np.where(same, 1, _OTHER_ATTENTION))

    def _of_longer_context(self, points: Sequence[Features], spared: Array) -> Array:
        """Room beyond the model's whole context counts only as a margin for the memory model's error."""
        leader, longest = self.ranked[0], self.problem.deployment.checkpoint.max_length or 2**30
        error = np.full(len(points), priors.CAPACITY_ERROR if self.memory.trusted else priors.ADVISORY_CAPACITY_ERROR)
        capacities = (self.memory.capacity(point.shape) for point in points)
        room = (longest if held is None else self._objective.usable_length(held, 2**30) for held in capacities)
        short = np.log([longest / max(tokens, 1) for tokens in room])
        expected = math.log(longest) - expected_gain(short, error) + _AT_FIRST_TRY * chance_above_zero(-short, error)
        reached = math.log(self._reach(leader)) if leader.status == "complete" else 0
        return expected_gain(expected - reached + spared - TIE, error)

    def _is_whole(self, context: int) -> bool:
        return 0 < self.problem.deployment.checkpoint.max_length <= context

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
