"""An earlier study's trials as points of the surrogate, each with the features that it had under its own workload."""

from dataclasses import replace

from autotune.engine import knobs
from autotune.engine.kernels import KERNEL_KNOBS, is_kernel
from autotune.engine.knobs import Settings
from autotune.search.history import Boot, Trial
from autotune.search.models.features import Encoder, Features
from autotune.search.problem import Problem


class EarlierResults:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._earlier = problem, problem.earlier
        self.trials = [trial for trial in problem.earlier.trials if not trial.failure]
        self._points: list[Features] = []
        if self.trials:
            assert problem.earlier.workload
            self._encoder = Encoder(problem, problem.earlier.workload, self.trials[0])
        for trial in self.trials:
            self._encoder.learn_crowding(trial, self._earlier.history.facts(trial).capacity)
            self._encoder.learn_acceptance(trial)

    def learn(self, boot: Boot) -> None:
        """A boot of the present study shows what `auto` stands for now."""
        if self.trials and self._encoder.learn(boot):
            self._points = []

    def learn_working(self, working: dict[str, float]) -> None:
        """Note the host's load by drafter. Earlier results already include that cost, so it must not count twice."""
        if self.trials and working != self._encoder.working:
            self._encoder.working, self._points = working, []

    def points(self) -> list[Features]:
        self._points = self._points or list(map(self._point, self.trials))
        return self._points

    def _point(self, trial: Trial) -> Features:
        point = self._encoder.of(trial.settings | self._automatic(trial), self._earlier.history.facts(trial).capacity)
        return replace(point, correlation=self._earlier.correlation)

    def _automatic(self, trial: Trial) -> Settings:
        """The kernels that `auto` stood for then. Another release may choose others."""
        logged, problem = self._earlier.history.facts(trial).kernels, self._problem
        return {
            name: value
            for name, layer in KERNEL_KNOBS.items()
            if layer in logged and problem.deployment.value(trial.settings, name) == knobs.AUTO
            for value in problem.choices(name, trial.settings)
            if value and value != knobs.AUTO and is_kernel(value, logged[layer])
        }
