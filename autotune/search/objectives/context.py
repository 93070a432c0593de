"""`--objective context`: the longest `max-model-len` that has been served. At equal lengths, speed decides."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from autotune import priors
from autotune.engine import knobs
from autotune.engine.deployment import Deployment, Settings, Shape
from autotune.measure.measurement import Measurement
from autotune.measure.workload import Workload
from autotune.search.history import Outcome, Trial
from autotune.search.models.surrogate import TIE, Array, chance_above_zero, expected_gain
from autotune.search.objective import Measured, Objective, TrialServer
from autotune.search.space import Knob

if TYPE_CHECKING:
    from autotune.search.models.features import Features
    from autotune.search.models.posterior import Posterior
    from autotune.search.problem import Problem
    from autotune.search.search import Search

_MOST_CUTS = 3
_LEAN_STEP = 1024
_SMALLER_CACHES = ("int8_per_token_head", "turboquant_k8v4", "nvfp4", "turboquant_4bit_nc")
"""Types of 3 bits lose more than the output check can tell, so they are tried only when asked for."""
_SPEED_TIEBREAK, _STEP_TIEBREAK = 0.05, 0.004
"""Of settings that reach about as far, the one that decodes and reads prompts faster is tried first."""


class Context(Objective):
    option: ClassVar[str] = "context"
    own_knobs: ClassVar[tuple[str, ...]] = (knobs.LENGTH,)
    scores_workload: ClassVar[bool] = False
    speed_label: ClassVar[str] = "speed at the same context"
    merit_label: ClassVar[str] = "context"
    decimals: ClassVar[int] = 0

    min_speed: float = 0.5
    """This share of the baseline's single-stream speed must be kept."""

    @property
    def unit(self) -> str:
        return "tokens"

    @property
    def goal(self) -> str:
        return f"the longest context for {self.streams} at a time, keeping {self.min_speed:.0%} of the speed"

    @classmethod
    def fields_from(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"min_speed": options["min_speed"], "streams": options["concurrency"] or 1}

    def workload_for(self, asked: Workload, options: Mapping[str, Any], notices: list[str]) -> Workload:
        if any(options[name] for name in ("workload", "prompt_tokens", "output_tokens", "requests", "rate")):
            notices.append(
                "--objective context sends prompts that fill the context, and times one short request. Of the "
                "workload's options, only --concurrency applies as given."
            )
        return asked.single_stream().but(adjustable=())

    def added_knobs(self, listed: dict[str, Knob], deployment: Deployment) -> dict[str, Knob]:
        """A built-in space gains what costs speed or precision, and makes room: smaller caches, and no compiling."""
        added, graphs, cache = {}, listed.get(knobs.GRAPH_MODE), listed.get(knobs.KV_DTYPE)
        if deployment.gpus and graphs and not graphs.asked and knobs.COMPILE_MODE not in listed:
            when = {name: (value,) for name, value in knobs.UNCOMPILED.items() if name != knobs.COMPILE_MODE}
            added[knobs.COMPILE_MODE] = Knob(name=knobs.COMPILE_MODE, values=(None, 0), when=when)
        if deployment.gpus and cache and not cache.asked:
            added[knobs.KV_DTYPE] = cache.but(values=(*cache.values, *_SMALLER_CACHES))
            added[knobs.SSM_DTYPE] = listed.get(knobs.SSM_DTYPE) or Knob(name=knobs.SSM_DTYPE, values=("bfloat16",))
        return added

    def to_boot(self, search: "Search", settings: Settings) -> Settings:
        return search.problem.tidy(settings | {knobs.LENGTH: knobs.AUTO})

    def finish_trial(self, server: TrialServer, settings: Settings, measurements: Sequence[Measurement]) -> Measured:
        """The longest prompt is served. A shorter one is read sooner, so one that misses a latency limit is cut."""
        length, tidy = server.context, server.problem.tidy
        if not server.shape.length or server.capacity < length * self.streams:
            length = self.fitted_length(server)
            settings = settings and tidy(settings | {knobs.LENGTH: length})
        proof = server.fill_context(length)
        for _ in range(_MOST_CUTS if settings else 0):
            excess = max((s.observed_ms([proof]) / s.limit_ms for s in self.slos if s.metric != "tpot"), default=0)
            if excess <= 1 or (shorter := int(0.9 * length / excess) // 16 * 16) < server.workload.longest:
                break
            settings, length = tidy(settings | {knobs.LENGTH: shorter}), shorter
            proof = server.fill_context(length)
        return Measured(settings, Outcome(measurements=measurements, proof=proof, context=length))

    def trial_prompt(self, context: int) -> int:
        return context

    def speed(self, measurement: Measurement) -> float:
        return measurement.stream_speed

    def score_of_served(self, outcome: Outcome, gpus: int) -> float | None:
        return outcome.context

    def merit(self, trial: Trial) -> float:
        return math.log(trial.context or 1)

    def expected_merit(self, posterior: "Posterior", shape: Shape) -> float:
        return math.log(max(posterior.context(shape), 1))

    def expected_gains(self, posterior: "Posterior", points: Sequence["Features"], in_speed: Array) -> Array:
        leader, reference = posterior.ranked[0], posterior.history.reference
        assert reference
        mean, spread = posterior.ahead(points, of=reference)
        fast_enough = chance_above_zero(mean - math.log(self.min_speed or 1e-9), spread)
        contexts = np.array([max(posterior.context(point.shape), 1) for point in points], dtype=float)
        longer = np.log(contexts) - (math.log(_reach(posterior, leader)) if leader.status == "complete" else 0)
        error = priors.CAPACITY_ERROR if posterior.memory.trusted else priors.ADVISORY_CAPACITY_ERROR
        at_the_maximum = contexts >= (posterior.problem.deployment.checkpoint.max_length or math.inf)
        in_context = expected_gain(longer - TIE, np.full(len(points), error))
        gain = np.where(at_the_maximum & (longer <= 0), in_speed, in_context)
        if not self._needs_more_than_fp8(posterior):
            held = posterior.features_of(leader).shape.kv_dtype
            gain *= [point.shape.kv_dtype == held or point.shape.kv_dtype not in _SMALLER_CACHES for point in points]
        steps = np.log2([point.shape.tokens for point in points])
        return np.asarray(gain * fast_enough * np.exp(_SPEED_TIEBREAK * mean + _STEP_TIEBREAK * steps))

    def _needs_more_than_fp8(self, posterior: "Posterior") -> bool:
        """Precision is given up in steps: fp8 is tried first, and is enough where it reaches the model's maximum."""
        problem, leader = posterior.problem, posterior.ranked[0]
        shape, longest = problem.deployment.shape, problem.deployment.checkpoint.max_length or math.inf
        if (leader.context or 0) >= longest:
            return False
        with_fp8 = [t for t in posterior.history.judged() if shape(t.settings).kv_dtype.startswith("fp8")]
        if not any(trial.status == "complete" for trial in with_fp8):
            return bool(with_fp8) or "fp8" not in problem.choices(knobs.KV_DTYPE, {})
        leanest = self.starting_points(problem, leader.settings | {knobs.KV_DTYPE: "fp8", knobs.LENGTH: knobs.AUTO})
        return all(posterior.context(shape(settings)) < longest for settings in leanest)

    def starting_points(self, problem: "Problem", leader: Settings) -> list[Settings]:
        """The leader with all that frees memory for the cache."""
        seqs = [count for count in problem.choices(knobs.SEQS, {}) if count and count >= self.streams]
        lean: Settings = ({knobs.SEQS: min(seqs)} if seqs else {}) | {knobs.TOKENS: _LEAN_STEP}
        lean |= {knobs.TEXT_ONLY: True} if knobs.TEXT_ONLY in problem.space.knobs else {}
        return [problem.tidy(leader | lean | graphs) for graphs in ({}, knobs.UNCOMPILED)]

    def context_floor(self, reference: Outcome | None) -> int:
        return self.min_context or 0

    def timed(self, outcome: Outcome) -> Sequence[Measurement]:
        return [outcome.proof] if outcome.proof else outcome.measurements

    def limit_ratios(self, outcome: Outcome, reference: Outcome | None) -> dict[str, float]:
        ratios = super().limit_ratios(outcome, reference)
        if reference and self.min_speed:
            ratios["speed"] = self.min_speed / self.speed_ratio(outcome.measurements, reference.measurements)
        return ratios


def _reach(posterior: "Posterior", trial: Trial) -> int:
    """The trial's context as a candidate's is reckoned. vLLM fits whole blocks, so its own figure can be lower."""
    assert trial.boot is not None
    boot, context = posterior.history.boots[trial.boot], trial.context or 1
    shape = posterior.problem.deployment.shape(boot.proposal.booted)
    fitted = not shape.length and boot.facts.max_model_len == context
    return max(context, posterior.context(shape)) if fitted else context
