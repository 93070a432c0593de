"""What the trials so far say about any setting: its effect, its speed, and the gain to expect from it."""

import math
from collections.abc import Iterator, Sequence
from statistics import variance

import numpy as np

from autotune.engine.deployment import Settings, Shape
from autotune.measure.measurement import Measurement
from autotune.measure.statistics import Noise
from autotune.measure.workload import Workload
from autotune.search.effects import Effect, Effects
from autotune.search.history import History, Trial
from autotune.search.memory import MemoryModel
from autotune.search.problem import Problem
from autotune.search.surrogate import Array, Observation, Surrogate, chance_above_zero, expected_gain

TIE = 0.015
"""Settings closer than this are taken as equal."""
_MOST_OBSERVATIONS = 160
_REPEAT_NOISE, _REPEAT_NOISE_WEIGHT = 0.03, 3
_ABANDONED_NOISE = 0.15
_MISS_PENALTY = 2
"""Missing a latency limit by 10% counts as 20% less speed."""
_HOPELESS = -0.5
"""So far behind the leader, any chance of a gain is an artefact of the model's wide tails."""
_CAPACITY_ERROR = 0.005


class Beliefs:
    """Call `update` after the history has changed. There must be a reference."""

    def __init__(self, problem: Problem, workload: Workload, history: History, plain_boots_count: bool) -> None:
        """Plain boots count unless they serve other lengths than the search."""
        self._plain_boots_count = plain_boots_count
        self._problem, self._objective, self._history = problem, problem.objective, history
        assert history.reference
        self.effects = Effects(problem, workload, history.reference)
        self._of_trial: list[Effect] = []
        self._learned_from: set[int] = set()
        self._trials_learned_from = 0
        self.seen: set[object] = set()
        """The keys of the effects that have been tried."""

    def update(self, memory: MemoryModel, pending: Sequence[Settings] = ()) -> None:
        self._memory = memory
        self._catch_up()
        usable = [trial for trial in self._history.trials if trial.measurements and not trial.failure]
        values = {trial.number: self._value(trial, trial.measurements) for trial in usable}
        if len(usable) > _MOST_OBSERVATIONS:
            best = sorted(usable, key=lambda t: -values[t.number] - self._log_context(t) * 100)[
                : _MOST_OBSERVATIONS // 2
            ]
            usable = list({t.number: t for t in [usable[0], *best, *usable[-_MOST_OBSERVATIONS // 2 :]]}.values())
        self.noise = self._repeat_noise(usable)
        observations = [
            Observation(self._of_trial[t.number], values[t.number], self._noise_of(t), t.boot or 0) for t in usable
        ]
        speeds = {t.number: [self._speeds(t.measurements)] for t in usable}
        for boot in self._history.boots.values() if self._plain_boots_count else ():
            if boot.confirms in speeds and boot.measurements and not boot.failure:
                trial = self._history.trials[boot.confirms]
                if boot.number != trial.boot:
                    speeds[trial.number].append(self._speeds(boot.measurements))
                    value, noise = self._value(trial, boot.measurements), self.noise / len(boot.measurements) ** 0.5
                    observations.append(Observation(self._of_trial[trial.number], value, noise, boot.number))
        self.boot_noise = Noise.of(speeds.values())
        doubt = 4 if self._objective.slos else 1
        self._surrogate = Surrogate(self.effects.choice_knobs, observations, self.boot_noise.spread, doubt)
        means = self._surrogate.predict([self._of_trial[trial.number] for trial in usable])[0]
        self._believed = {trial.number: float(mean) for trial, mean in zip(usable, means, strict=True)}
        self.ranked = sorted(usable, key=self._rank)
        """Best first, those that keep the limits before those that miss them."""
        if pending:
            # Taking a running trial's expected result as seen sends the next proposal elsewhere.
            effects = [self.effect(settings) for settings in pending]
            guessed = self._surrogate.predict(effects)[0]
            observations += [
                Observation(e, v, self.noise, -1 - i) for i, (e, v) in enumerate(zip(effects, guessed, strict=True))
            ]
            self._surrogate = Surrogate(self.effects.choice_knobs, observations, self.boot_noise.spread, doubt)

    def effect(self, settings: Settings, capacity: float | None = None) -> Effect:
        return self.effects.of(settings, capacity or self._memory.capacity(self._problem.deployment.shape(settings)))

    def key(self, effect: Effect) -> object:
        if self._objective.name != "context":
            return effect.key
        return effect.key, round(math.log(max(self.context(effect.shape), 1), 1.02))

    def speed(self, trial: Trial) -> float:
        """A logarithm, with the luck of the trial's own measurements discounted."""
        return self._believed[trial.number]

    def ahead(self, effects: Sequence[Effect], of: Trial) -> tuple[Array, Array]:
        """How much faster than the trial each is, as a logarithm, and the standard deviation of that."""
        return self._surrogate.predict(effects, beside=self._of_trial[of.number])

    def effect_of(self, trial: Trial) -> Effect:
        return self._of_trial[trial.number]

    def lead(self, trial: Trial, other: Trial) -> float:
        """How much better the trial is than the other, as a logarithm: in context where that differs, else in speed."""
        longer = self._log_context(trial) - self._log_context(other)
        return longer if abs(longer) > TIE / 2 else self.speed(trial) - self.speed(other)

    def finalists(self) -> Iterator[Trial]:
        """The trials that keep every limit, best first. Of those that tie, the fewest changes come first."""
        waiting = [trial for trial in self.ranked if trial.status == "complete"]
        while waiting:
            ties = [t for t in waiting if self._log_context(t) >= self._log_context(waiting[0]) - TIE / 2]
            fastest = max(map(self.speed, ties))
            yield (best := min((t for t in ties if self.speed(t) >= fastest - TIE), key=lambda t: len(t.settings)))
            waiting = [trial for trial in waiting if trial is not best]

    def gains(self, effects: Sequence[Effect]) -> Array:
        """The improvement over the leader to expect from each, as a logarithm."""
        leader = self.ranked[0]
        ahead, doubt = self._surrogate.predict(effects, beside=self._of_trial[leader.number])
        speed_gain = expected_gain(ahead, doubt) * (ahead > _HOPELESS)
        if self._objective.name != "context":
            return speed_gain
        reference = self._history.reference
        assert reference
        mean, spread = self._surrogate.predict(effects, beside=self._of_trial[reference.number])
        fast_enough = chance_above_zero(mean - math.log(self._objective.min_speed or 1e-9), spread)
        contexts = np.array([max(self.context(effect.shape), 1) for effect in effects], dtype=float)
        longer = np.log(contexts) - (math.log(self._reach(leader)) if leader.status == "complete" else 0)
        error = _CAPACITY_ERROR if self._memory.trusted else 0.05
        at_the_maximum = contexts >= (self._problem.deployment.checkpoint.max_length or math.inf)
        gain = np.where(
            at_the_maximum & (longer <= 0), speed_gain, expected_gain(longer - TIE, np.full(len(effects), error))
        )
        # Of settings that reach about as far, try first the one that decodes and reads prompts faster.
        tokens = np.log2([effect.shape.tokens for effect in effects])
        return np.asarray(gain * fast_enough * np.exp(0.05 * mean + 0.004 * tokens))

    def _rank(self, trial: Trial) -> tuple[float, ...]:
        return trial.status == "abandoned", trial.miss, -self._log_context(trial), -self.speed(trial)

    def context(self, shape: Shape) -> int:
        """The longest context that this shape is expected to serve."""
        longest = shape.length or self._problem.deployment.checkpoint.max_length or 2**30
        capacity = self._memory.capacity(shape)
        return longest if capacity is None else self._objective.usable_length(capacity, longest)

    def _reach(self, trial: Trial) -> int:
        """Its context as candidates' are reckoned. vLLM fits whole blocks, so its own figure can be lower."""
        assert trial.boot is not None
        boot, context = self._history.boots[trial.boot], trial.context or 1
        shape = self._problem.deployment.shape(boot.proposal.booted)
        fitted = not shape.length and boot.facts.max_model_len == context
        return max(context, self.context(shape)) if fitted else context

    def _log_context(self, trial: Trial) -> float:
        return math.log(trial.context) if self._objective.name == "context" and trial.context else 0

    def _catch_up(self) -> None:
        for boot in self._history.boots.values():
            if boot.served and boot.number not in self._learned_from:
                self._learned_from.add(boot.number)
                if self.effects.learn(boot):
                    self._of_trial, self.seen = [], set()
        for trial in self._history.trials[self._trials_learned_from :]:
            if self.effects.learn_crowding(trial, self._history.facts(trial).capacity):
                self._of_trial, self.seen = [], set()
        self._trials_learned_from = len(self._history.trials)
        for trial in self._history.trials[len(self._of_trial) :]:
            effect = self.effect(trial.settings, self._history.facts(trial).capacity)
            self._of_trial.append(effect)
            if not trial.failure:
                self.seen.add(self.key(effect))

    def _speeds(self, measurements: Sequence[Measurement]) -> list[float]:
        return [self._objective.speed(measurement, 1) for measurement in measurements]

    def _value(self, trial: Trial, measurements: Sequence[Measurement]) -> float:
        speed = self._objective.mean_speed(measurements, self._problem.gpus(trial.settings))
        missed = sum(max(trial.violations.get(str(slo), 0), 0) for slo in self._objective.slos)
        return math.log(speed) - _MISS_PENALTY * missed

    def _noise_of(self, trial: Trial) -> float:
        return _ABANDONED_NOISE if trial.status == "abandoned" else self.noise / math.sqrt(len(trial.measurements))

    def _repeat_noise(self, trials: Sequence[Trial]) -> float:
        repeats = [list(map(math.log, self._speeds(trial.measurements))) for trial in trials if trial.score]
        squares = sum(variance(values) * (len(values) - 1) for values in repeats if len(values) > 1)
        freedom = sum(len(values) - 1 for values in repeats)
        return math.sqrt((squares + _REPEAT_NOISE_WEIGHT * _REPEAT_NOISE**2) / (freedom + _REPEAT_NOISE_WEIGHT))
