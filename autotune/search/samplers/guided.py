"""`--sampler guided`: Bayesian optimisation, by expected gain for each second of GPU time."""

from typing import ClassVar

from autotune.search.acquisition import best_candidates
from autotune.search.samplers.base import Sampler
from autotune.search.search import Candidate


class GuidedSampler(Sampler):
    follows_model: ClassVar[bool] = True

    def find_candidates(self) -> list[Candidate]:
        return best_candidates(self.search)
