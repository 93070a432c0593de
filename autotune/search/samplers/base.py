"""The base of the samplers: Optuna asks for a trial, and gets the best candidate that the study can afford."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from autotune.engine.knobs import Settings
from autotune.search.parameters import as_parameters
from autotune.search.search import Candidate, Search


class Sampler(BaseSampler):
    """An Optuna sampler that learns from the search's history, which also has plain boots, logs and costs."""

    follows_model: ClassVar[bool] = False
    """Whether it proposes by expected gain, so that a setting that it leaves untried promised too little."""
    screening_credit: ClassVar[float] = 0
    """The gain that is credited to every batch limit that a boot could still screen."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.admits: Callable[[Candidate], bool] | None = None
        """The next trial that is asked for must pass this. It is None while that trial is an enqueued one."""
        self.proposed: Settings = {}
        """The settings that it last proposed. They may hold more than the parameters, such as a context."""
        self._candidates: list[Candidate] = []
        self._version = 0

    @abstractmethod
    def find_candidates(self) -> list[Candidate]:
        """What it would boot next, in its order of preference. An empty list ends the search."""

    def candidates(self) -> list[Candidate]:
        if self._version != self.search.version:
            self._candidates, self._version = self.find_candidates(), self.search.version
        return self._candidates

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        if admits := self.admits:
            self.proposed, self.admits = next(filter(admits, self.candidates())).settings, None

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return as_parameters(self.search.problem, self.proposed).distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return as_parameters(self.search.problem, self.proposed).values

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is no knob of this study's space")
