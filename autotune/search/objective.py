"""The base class of objectives: what a study looks for, how that is scored, and the limits that a winner must keep.

Each objective has a file in `objectives/`, named as its option. `methods.py` says how servers are measured for it.
"""

import importlib
import math
import pkgutil
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, SerializeAsAny

from autotune.engine import knobs
from autotune.measure.measurement import Measurement
from autotune.measure.slo import Slo
from autotune.measure.workload import Workload
from autotune.record import Record
from autotune.search import objectives
from autotune.search.history import Outcome, Trial
from autotune.units import format_figure

_CONTEXT_SLACK = 0.02
"""The share of the cache that a fitted context leaves unused, since the room varies a little from boot to boot."""
_EQUAL_MERIT = 0.0075
_CLASSES: dict[str, type["Objective"]] = {}


class Objective(Record):
    """What a study looks for. A subclass is found by its `option`, and its fields are stored with the study."""

    name: str = "throughput"
    slos: tuple[Slo, ...] = ()
    min_context: int | None = None
    headroom: int | None = None
    """The bytes of GPU memory to leave free. With None, as many as the baseline leaves, up to 1 GiB."""
    max_kl: float | None = None
    soak: float | None = None
    """The seconds of mixed traffic that a launch must survive. These two are None where the user gave none."""
    streams: int = 1
    """The number of requests of full length that must fit at once."""

    option: ClassVar[str]
    direction: ClassVar[Literal["maximize", "minimize"]] = "maximize"
    """Whether higher or lower scores are better."""
    least_requests: ClassVar[int] = 1
    scores_workload: ClassVar[bool] = True
    """Whether the score comes from serving the workload. If not, it is the longest context that was served."""
    chooses_load: ClassVar[bool] = False
    """Whether the score is found by raising the load until a limit is missed."""
    score_label: ClassVar[str] = ""
    """The name of the score's row in the summary. Empty if another row shows the score already."""
    speed_label: ClassVar[str] = "speed"
    merit_label: ClassVar[str] = "score"
    decimals: ClassVar[int] = 1

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        _CLASSES[cls.option] = cls

    # How it reads.

    @property
    @abstractmethod
    def unit(self) -> str: ...

    @property
    @abstractmethod
    def goal(self) -> str:
        """What the study looks for, as in "the lowest mean latency"."""

    def figure(self, score: float) -> str:
        return format_figure(score)

    def sentence(self, score: str, before: str) -> str:
        """The result in the objective's own words, if it has any. `before` is empty where the baseline stays."""
        return ""

    # How it sets the study up.

    @classmethod
    def fields_from(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """The values of the subclass's own fields, from the options of `run`."""
        return {}

    def workload_for(self, asked: Workload, options: Mapping[str, Any], notices: list[str]) -> Workload:
        return asked

    @property
    def own_knobs(self) -> tuple[str, ...]:
        """The knobs whose values the objective finds itself, so that they can be neither tuned nor pinned."""
        return () if self.scores_workload else (knobs.LENGTH,)

    @property
    def compares_layouts(self) -> bool:
        """Whether each candidate fills the GPUs with replicas, and gets a load in proportion to them."""
        return False

    def at_equal_load(self) -> "Objective":
        """The objective for comparing launches that are sent the same requests, whatever their GPUs."""
        return self

    def cache_for(self, context: int) -> int:
        """The tokens that a cache must hold for this context to be usable."""
        return math.ceil(context * self.streams / (1 - _CONTEXT_SLACK))

    def usable_length(self, capacity: float, longest: int) -> int:
        """The context to ask for, given the cache's tokens and the most that the model allows."""
        room = capacity / self.streams * (1 - _CONTEXT_SLACK)
        if room >= longest:
            return longest
        step = 256 if room > 16_384 else 16
        return max(int(room // step * step), 0)

    # How it scores.

    @abstractmethod
    def speed(self, measurement: Measurement) -> float:
        """The figure of a whole server that varies from boot to boot. More is better, whatever the direction."""

    def gpus_charged(self, gpus: int) -> int:
        """The number by which the speed of a server on so many GPUs is divided."""
        return 1

    def mean_speed(self, measurements: Sequence[Measurement], gpus: int = 1) -> float:
        return geometric_mean(map(self.speed, measurements)) / self.gpus_charged(gpus)

    def speed_ratio(self, ours: Sequence[Measurement], theirs: Sequence[Measurement]) -> float:
        """The ratio of two whole servers' speeds, whatever GPUs they have."""
        return self.mean_speed(ours) / self.mean_speed(theirs)

    def score(self, outcome: Outcome, gpus: int) -> float | None:
        return None if outcome.status in ("failed", "abandoned") else self.score_of_served(outcome, gpus)

    def score_of_served(self, outcome: Outcome, gpus: int) -> float | None:
        return self.mean_speed(outcome.measurements, gpus)

    def merit(self, trial: Trial) -> float:
        """The logarithm of the part of the score that has no noise. Trials rank by it, and then by speed."""
        return 0

    def ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        """The complete trials, with the best score first. The search chooses its finalists with more care."""
        complete = (trial for trial in trials if trial.status == "complete")
        return sorted(complete, key=lambda trial: trial.score or 0, reverse=self.direction == "maximize")

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        """The trial with the best score."""
        return next(iter(self.ranked(trials)), None)

    def exact_ratio(self, trial: Trial, reference: Trial) -> float | None:
        """The gain, where it lies in the merit and so needs no boots to make it sure."""
        lead = self.merit(trial) - self.merit(reference)
        return math.exp(lead) if abs(lead) > _EQUAL_MERIT else None

    # Its limits.

    def context_floor(self, reference: Outcome | None) -> int:
        """The shortest context that a winner may have."""
        return self.min_context or (reference and reference.context) or 0

    def timed(self, outcome: Outcome) -> Sequence[Measurement]:
        """The measurements to which the limits on latency apply."""
        return outcome.measurements

    def violations(self, outcome: Outcome, reference: Outcome | None) -> dict[str, float]:
        return {name: math.log(max(ratio, 1e-3)) for name, ratio in self.limit_ratios(outcome, reference).items()}

    def limit_ratios(self, outcome: Outcome, reference: Outcome | None) -> dict[str, float]:
        """For each limit, a ratio that is above 1 where it is missed."""
        ratios = {str(slo): slo.observed_ms(self.timed(outcome)) / slo.limit_ms for slo in self.slos}
        if outcome.context and (floor := self.context_floor(reference)):
            ratios["context"] = floor / outcome.context
        free = [m.free_bytes for m in (*outcome.measurements, outcome.proof) if m and m.free_bytes is not None]
        if self.headroom and free:
            ratios["headroom"] = self.headroom / max(min(free), self.headroom / 3)
        return ratios


def objective_class(option: str) -> type[Objective]:
    for module in pkgutil.iter_modules(objectives.__path__):
        importlib.import_module(f"{objectives.__name__}.{module.name}")
    if option not in _CLASSES:
        raise ValueError(f"Choose from {', '.join(sorted(_CLASSES))}")
    return _CLASSES[option]


def _by_name(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    return objective_class(stored.get("name", Objective.model_fields["name"].default))(**stored)


AnyObjective = Annotated[SerializeAsAny[Objective], BeforeValidator(_by_name)]
"""The type of a record's field that holds an objective of any class."""
