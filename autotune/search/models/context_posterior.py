"""The posterior of a study that looks for the longest context, where the memory model predicts the gain."""

import math
from collections.abc import Sequence

import numpy as np

from autotune import priors
from autotune.engine import knobs
from autotune.engine.shape import Shape
from autotune.search.added_knobs import SMALLER_CACHES
from autotune.search.history import Trial
from autotune.search.models.features import Features
from autotune.search.models.posterior import Posterior
from autotune.search.models.surrogate import TIE, Array, chance_above_zero, expected_gain
from autotune.search.objectives.context import Context
from autotune.search.starts import starting_points

_SPEED_TIEBREAK, _STEP_TIEBREAK = 0.05, 0.004
"""Of settings that reach about as far, the one that decodes and reads prompts faster is tried first."""


class ContextPosterior(Posterior):
    def _expected_merit(self, shape: Shape) -> float:
        return math.log(max(self.context(shape), 1))

    def _in_score(self, points: Sequence[Features], in_speed: Array) -> Array:
        assert isinstance(self._objective, Context)
        leader, reference = self.ranked[0], self.history.reference
        assert reference
        mean, spread = self.ahead(points, of=reference)
        fast_enough = chance_above_zero(mean - math.log(self._objective.min_speed or 1e-9), spread)
        contexts = np.array([max(self.context(point.shape), 1) for point in points], dtype=float)
        longer = np.log(contexts) - (math.log(self._reach(leader)) if leader.status == "complete" else 0)
        error = priors.CAPACITY_ERROR if self.memory.trusted else priors.ADVISORY_CAPACITY_ERROR
        at_the_maximum = contexts >= (self.problem.deployment.checkpoint.max_length or math.inf)
        in_context = expected_gain(longer - TIE, np.full(len(points), error))
        gain = np.where(at_the_maximum & (longer <= 0), in_speed, in_context)
        if not self._needs_more_than_fp8():
            held = self.features_of(leader).shape.kv_dtype
            gain *= [point.shape.kv_dtype == held or point.shape.kv_dtype not in SMALLER_CACHES for point in points]
        steps = np.log2([point.shape.tokens for point in points])
        return np.asarray(gain * fast_enough * np.exp(_SPEED_TIEBREAK * mean + _STEP_TIEBREAK * steps))

    def _needs_more_than_fp8(self) -> bool:
        """Whether a cache type smaller than fp8 is worth trying: fp8 has been tried, and falls short of the maximum."""
        problem, leader = self.problem, self.ranked[0]
        shape, longest = problem.deployment.shape, problem.deployment.checkpoint.max_length or math.inf
        if (leader.context or 0) >= longest:
            return False
        with_fp8 = [t for t in self.history.judged() if shape(t.settings).kv_dtype.startswith("fp8")]
        if not any(trial.status == "complete" for trial in with_fp8):
            return bool(with_fp8) or "fp8" not in problem.choices(knobs.KV_DTYPE, {})
        leanest = starting_points(problem, leader.settings | {knobs.KV_DTYPE: "fp8", knobs.LENGTH: knobs.AUTO})
        return all(self.context(shape(settings)) < longest for settings in leanest)

    def _reach(self, trial: Trial) -> int:
        """The trial's context as a candidate's is reckoned. vLLM fits whole blocks, so its own figure can be lower."""
        assert trial.boot is not None
        boot, context = self.history.boots[trial.boot], trial.context or 1
        shape = self.problem.deployment.shape(boot.proposal.booted)
        fitted = not shape.length and boot.facts.max_model_len == context
        return max(context, self.context(shape)) if fitted else context
