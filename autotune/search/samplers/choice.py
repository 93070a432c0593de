"""The samplers by the names of `--sampler`."""

from autotune.search.samplers.base import Sampler
from autotune.search.samplers.drawing import GridSampler, RandomSampler, TpeSampler
from autotune.search.samplers.guided import GuidedSampler

SAMPLERS: dict[str, type[Sampler]] = {
    "guided": GuidedSampler,
    "tpe": TpeSampler,
    "random": RandomSampler,
    "grid": GridSampler,
}
