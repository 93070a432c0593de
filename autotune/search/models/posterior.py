"""The posterior: what the trials so far say about the speed of any setting, and the gain to expect from it."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import variance
from typing import NamedTuple

from autotune import priors
from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.engine.shape import Shape
from autotune.measure.measurement import Measurement
from autotune.measure.statistics import NEGLIGIBLE_GAIN, Noise
from autotune.measure.workload import Workload
from autotune.search.history import History, Trial
from autotune.search.models.earlier_results import EarlierResults
from autotune.search.models.features import Encoder, Features, Key
from autotune.search.models.memory import MemoryModel
from autotune.search.models.surrogate import TIE, Improvement, Observation, Prediction, Surrogate
from autotune.search.problem import Problem

_MOST_OBSERVATIONS = 160
_EARLIER_BOOTS = -1000
_MISS_PENALTY = 2
"""The factor by which a missed latency limit counts as lost speed."""
_MERIT_STEP = math.log(1.02)


class Identity(NamedTuple):
    """What two candidates share if they would score alike."""

    key: Key
    merit: int


class Posterior:
    """The fitted model of speed, for a history that has a reference. Call `update` after that has changed."""

    def __init__(self, problem: Problem, workload: Workload, history: History, plain_boots_count: bool) -> None:
        """Plain boots count as observations unless they serve other lengths than the search."""
        self._plain_boots_count = plain_boots_count
        self.problem, self._objective, self.history = problem, problem.objective, history
        assert history.reference
        self._encoder = Encoder(problem, workload, history.reference)
        self._earlier = EarlierResults(problem)
        self._of_trial: list[Features] = []
        self._learned_from: set[int] = set()
        self._trials_learned_from = 0
        self.tried: set[Identity] = set()

    def update(self, memory: MemoryModel, pending: Sequence[Settings], is_doomed: Callable[[Settings], bool]) -> None:
        """Fit the model. A trial whose settings are doomed still teaches it about speed, but cannot lead."""
        self.memory = memory
        self._catch_up()
        usable = self._usable_trials()
        # A launch that failed has shown nothing of its other values, and the rules keep it from being repeated.
        measured = (trial for trial in self.history.judged() if trial.measurements)
        self._begun = [*map(self.features_of, measured), *map(self.features, pending), *self._earlier.points()]
        observations = [*self._observations(usable), *self._earlier_observations()]
        self._fit(observations)
        means = self._surrogate.predict([self.features_of(trial) for trial in usable]).mean
        self._means = {trial.number: float(mean) for trial, mean in zip(usable, means, strict=True)}
        self.ranked = sorted((trial for trial in usable if not is_doomed(trial.settings)), key=self._rank)
        """The trials, best first. Those that keep the limits come before those that miss them."""
        if pending:
            # Taking a running trial's expected result as seen sends the next proposal elsewhere.
            points = [self.features(settings) for settings in pending]
            expected = enumerate(zip(points, self._surrogate.predict(points).mean, strict=True))
            self._fit([*observations, *(Observation(p, value, self._noise, -1 - i) for i, (p, value) in expected)])

    def features(self, settings: Settings, capacity: float | None = None) -> Features:
        return self._encoder.of(settings, capacity or self.memory.capacity(self.problem.deployment.shape(settings)))

    def features_of(self, trial: Trial) -> Features:
        return self._of_trial[trial.number]

    def accepted_drafts(self, drafter: str) -> tuple[float, ...]:
        """The drafts accepted at each position, over the drafter's runs on this text. Empty before the first."""
        return self._encoder.accepted.get(drafter, ())

    def is_new_in_release(self, point: Features, choice: int) -> bool:
        """Whether the earlier study could not have this value."""
        return (self._encoder.choice_knobs[choice], point.choices[choice]) in self.problem.earlier.new_values

    def had_look(self, point: Features, choice: int) -> bool:
        """Whether the point's value for this choice was measured where nothing else can have been to blame.

        For what a survey can time, that or any trial will do. For another value, a trial must have had the point's
        choices, but for kernels and knobs of the host, and about its batch limits.
        """
        names = self._encoder.choice_knobs
        with_value = (other for other in self._begun if other.choices[choice] == point.choices[choice])
        if knobs.spec_of(names[choice]).family:
            return names[choice] in point.timed or any(with_value)

        def is_like(other: Features) -> bool:
            limits = (point.sizes.admitted, other.sizes.admitted), (point.sizes.step, other.sizes.step)
            differing = self.differences(point, other).keys() - self.problem.only_for_host
            same = all(knobs.spec_of(name).family and name != knobs.KV_DTYPE for name in differing)
            return same and all(max(pair) <= 2 * min(pair) for pair in limits)

        return any(map(is_like, with_value))

    def differences(self, point: Features, other: Features) -> dict[str, int]:
        """The knobs in which two points choose differently, each with its place among the choices."""
        names = enumerate(self._encoder.choice_knobs)
        return {name: index for index, name in names if point.choices[index] != other.choices[index]}

    def identity(self, point: Features) -> Identity:
        return Identity(point.key, round(self._expected_merit(point.shape) / _MERIT_STEP))

    def speed(self, trial: Trial) -> float:
        """The logarithm of the trial's speed, with the luck of its own measurements discounted.

        Each knob of the host counts only with what it brings beyond a negligible gain, or a lucky one would lead.
        """
        if trial.number not in self._means:  # Of very many trials, only some are fitted.
            self._means[trial.number] = float(self._surrogate.predict([self.features_of(trial)]).mean[0])
        return self._means[trial.number] - NEGLIGIBLE_GAIN * len(self.problem.only_for_host & trial.settings.keys())

    def ahead(self, points: Sequence[Features], of: Trial) -> Prediction:
        """How much faster than the trial each point is, as a logarithm."""
        return self._surrogate.predict(points, beside=self.features_of(of))

    def lead(self, trial: Trial, other: Trial) -> float:
        """How much better the trial is than the other, as a logarithm: in merit where that differs, else in speed."""
        merit = self._merit(trial) - self._merit(other)
        return merit if abs(merit) > TIE / 2 else self.speed(trial) - self.speed(other)

    def finalists(self) -> Iterator[Trial]:
        """The trials that keep every limit, best first. Of those that tie, the fewest changes come first."""
        waiting, merit = [trial for trial in self.ranked if trial.status == "complete"], self._merit
        while waiting:
            ties = [t for t in waiting if merit(t) >= merit(waiting[0]) - TIE / 2]
            fastest = max(map(self.speed, ties))
            yield (best := min((t for t in ties if self.speed(t) >= fastest - TIE), key=lambda t: len(t.settings)))
            waiting = [trial for trial in waiting if trial is not best]

    def gains(self, points: Sequence[Features]) -> Improvement:
        """The improvement over the leader to expect from each point, as a logarithm."""
        return self._surrogate.improvement(points, on=self.features_of(self.ranked[0]))

    def context(self, shape: Shape) -> int:
        """The longest context that this shape is expected to serve."""
        longest = shape.length or self.problem.deployment.checkpoint.max_length or 2**30
        capacity = self.memory.capacity(shape)
        return longest if capacity is None else self._objective.usable_length(capacity, longest)

    def _merit(self, trial: Trial) -> float:
        return self._objective.merit(trial)

    def _expected_merit(self, shape: Shape) -> float:
        return 0

    def _rank(self, trial: Trial) -> tuple[float, ...]:
        return trial.status == "abandoned", trial.miss, -self._merit(trial), -self.speed(trial)

    def _usable_trials(self) -> list[Trial]:
        """The trials that were measured; of very many, the first, the best and the latest."""
        usable, half = [t for t in self.history.trials if t.measurements and not t.failure], _MOST_OBSERVATIONS // 2
        if len(usable) <= _MOST_OBSERVATIONS:
            return usable
        best = sorted(usable, key=lambda t: (-self._objective.merit(t), -self._value(t, t.measurements)))
        return list({t.number: t for t in [usable[0], *best[:half], *usable[-half:]]}.values())

    def _observations(self, trials: list[Trial]) -> list[Observation]:
        """An observation for each trial and each of its plain boots. The noise is estimated on the way."""
        self._noise = self._repeat_noise(trials)
        observations = [self._observation(trial, trial.measurements, trial.boot or 0) for trial in trials]
        speeds = {trial.number: [self._speeds(trial.measurements)] for trial in trials}
        for boot in self.history.boots.values() if self._plain_boots_count else ():
            if boot.confirms in speeds and boot.measurements and not boot.failure:
                trial = self.history.trials[boot.confirms]
                if boot.number != trial.boot:
                    speeds[trial.number].append(self._speeds(boot.measurements))
                    observations.append(self._observation(trial, boot.measurements, boot.number))
        self.boot_noise = Noise.of(speeds.values())
        return observations

    def _earlier_observations(self) -> Iterator[Observation]:
        """The observations of the earlier study. Their boots get numbers that no boot of this study has."""
        for trial, point in zip(self._earlier.trials, self._earlier.points(), strict=True):
            yield self._observation(trial, trial.measurements, _EARLIER_BOOTS - (trial.boot or 0), point)

    def _observation(
        self, trial: Trial, measurements: Sequence[Measurement], boot: int, point: Features | None = None
    ) -> Observation:
        noise = priors.ABANDONED_NOISE if measurements[-1].abandoned else self._noise / math.sqrt(len(measurements))
        return Observation(point or self.features_of(trial), self._value(trial, measurements), noise, boot)

    def _fit(self, observations: Sequence[Observation]) -> None:
        self._surrogate = Surrogate(self._encoder.choice_knobs, observations, self.boot_noise.spread)

    def _catch_up(self) -> None:
        """Encode the new trials, and all trials again if the encoder has learned something."""
        for boot in self.history.boots.values():
            if boot.served and boot.number not in self._learned_from:
                self._learned_from.add(boot.number)
                self._earlier.learn(boot)
                if self._encoder.learn(boot):
                    self._of_trial, self.tried = [], set()
        for trial in self.history.trials[self._trials_learned_from :]:
            crowding = self._encoder.learn_crowding(trial, self.history.facts(trial).capacity)
            acceptance = self._encoder.learn_acceptance(trial)
            if crowding or acceptance:
                self._of_trial, self.tried = [], set()
        self._trials_learned_from = len(self.history.trials)
        if self._encoder.learn_kernels(self.history):
            self._earlier.learn_working(self._encoder.working)
            self._of_trial, self.tried = [], set()
        for trial in self.history.trials[len(self._of_trial) :]:
            self._of_trial.append(point := self.features(trial.settings, self.history.facts(trial).capacity))
            if not trial.failure:
                self.tried.add(self.identity(point))

    def _speeds(self, measurements: Sequence[Measurement]) -> list[float]:
        return list(map(self._objective.speed, measurements))

    def _value(self, trial: Trial, measurements: Sequence[Measurement]) -> float:
        speed = self._objective.mean_speed(measurements, self.problem.gpus(trial.settings))
        missed = (not self._objective.chooses_load) * sum(
            max(trial.violations.get(str(slo), 0), 0) for slo in self._objective.slos
        )
        return math.log(speed) - _MISS_PENALTY * missed

    def _repeat_noise(self, trials: Sequence[Trial]) -> float:
        repeats = [list(map(math.log, self._speeds(trial.measurements))) for trial in trials if trial.score]
        squares = sum(variance(values) * (len(values) - 1) for values in repeats if len(values) > 1)
        freedom, weight = sum(len(values) - 1 for values in repeats), priors.REPEAT_NOISE_WEIGHT
        return math.sqrt((squares + weight * priors.REPEAT_NOISE**2) / (freedom + weight))
