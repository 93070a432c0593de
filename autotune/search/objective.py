"""The base class of objectives, with the limits that every winner must keep.

An objective says how it measures, scores, ranks, proves and reads. Each has a file in `objectives/`, named as its
option, and no other code asks which one a study has.
"""

import importlib
import math
import pkgutil
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol

from pydantic import BeforeValidator, SerializeAsAny

from autotune.engine import knobs
from autotune.engine.causes import Cause, Failure
from autotune.engine.deployment import Deployment, Settings, Shape
from autotune.engine.live_limits import Limits
from autotune.execution.worker import TrialFailedError
from autotune.measure.measurement import Measurement
from autotune.measure.slo import Slo
from autotune.measure.workload import Workload
from autotune.record import Record
from autotune.search import objectives
from autotune.search.history import Outcome, Trial
from autotune.search.space import Knob
from autotune.units import format_figure

if TYPE_CHECKING:
    from autotune.search.models.features import Features
    from autotune.search.models.posterior import Posterior
    from autotune.search.models.surrogate import Array
    from autotune.search.problem import Problem
    from autotune.search.search import Search

_CONTEXT_SLACK = 0.02
"""A length that vLLM fitted has no slack, and the room varies a little from boot to boot."""
_EQUAL_MERIT = 0.0075
_LEAN_STEP = 2048
_CLASSES: dict[str, type["Objective"]] = {}


class TrialServer(Protocol):
    """What an objective may ask of the server that a trial runs on."""

    @property
    def problem(self) -> "Problem": ...

    @property
    def shape(self) -> Shape: ...

    @property
    def context(self) -> int: ...

    @property
    def capacity(self) -> int: ...

    @property
    def workload(self) -> Workload: ...

    def fill_context(self, length: int) -> Measurement: ...


class Send(Protocol):
    def __call__(self, workload: Workload, give_up_after: float | None = None) -> Measurement: ...


@dataclass(frozen=True)
class Task:
    """What a server is to be measured on."""

    workload: Workload
    """It is in proportion to the GPUs that run, where layouts are compared."""
    stands_for: float = 1
    """The layout has so many times the servers that run."""
    leader: Measurement | None = None
    """The search's trial must beat this. A confirming boot has its own trial's."""
    confirms: bool = False
    give_up_after: float | None = None
    spare_seconds: float = math.inf
    """A result that is refined over several loads must do with this, or its launch could not be confirmed in time."""


@dataclass(frozen=True)
class Measured:
    """A trial's outcome, and its settings with what the server chose written out."""

    settings: Settings
    outcome: Outcome


class Objective(Record):
    """A subclass that sets `option` is known by it from then on. Its own fields are stored with the study."""

    name: str = "throughput"
    slos: tuple[Slo, ...] = ()
    min_context: int | None = None
    headroom: int = 0
    streams: int = 1
    """So many requests of full length must fit at once."""

    option: ClassVar[str]
    direction: ClassVar[Literal["maximize", "minimize"]] = "maximize"
    """It says which scores are better."""
    own_knobs: ClassVar[tuple[str, ...]] = ()
    """The objective finds their values itself, so they can be neither tuned nor pinned."""
    least_requests: ClassVar[int] = 1
    scores_workload: ClassVar[bool] = True
    """The score comes from serving the workload. Only then can it be screened, and a slow measurement abandoned."""
    chooses_load: ClassVar[bool] = False
    """It sends the workload's requests at loads of its own, so a measurement's time says nothing of the speed."""
    score_label: ClassVar[str] = ""
    """It names the score's row in the summary, unless another row shows the score already."""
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
        """It completes "the study looks for"."""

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
    def compares_layouts(self) -> bool:
        """Each layout fills the GPUs with replicas, and is loaded in proportion to them."""
        return False

    def has_option(self, option: str) -> bool:
        """Whether `--objective OPTION` is this objective, so that what one study found holds for the other."""
        return option == self.option

    def at_equal_load(self) -> "Objective":
        """The objective for comparing launches that are sent the same requests, whatever their GPUs."""
        return self

    def added_knobs(self, listed: dict[str, Knob], deployment: Deployment) -> dict[str, Knob]:
        """Where layouts are compared, a built-in space gains vLLM's own data parallelism."""
        tensor, experts = listed.get(knobs.TENSOR_PARALLEL), listed.get(knobs.EXPERT_PARALLEL)
        if not (self.compares_layouts and deployment.widest > 1 and tensor and not tensor.asked):
            return {}
        ranks = [count for count in range(1, deployment.widest + 1) if deployment.widest % count == 0]
        added = {knobs.DATA_PARALLEL: listed.get(knobs.DATA_PARALLEL) or Knob(name=knobs.DATA_PARALLEL, values=ranks)}
        return added | ({experts.name: experts.but(when={})} if experts and not experts.asked else {})

    def planned_workload(self, workload: Workload, problem: "Problem", trials: Sequence[Trial]) -> Workload:
        """The workload by which the search reasons about batch limits and the cache."""
        return workload

    # How it measures.

    def to_boot(self, search: "Search", settings: Settings) -> Settings:
        """A candidate's settings with the context that it is booted with."""
        problem, floor = search.problem, self.min_context
        settings = problem.with_replicas(settings)
        shape = problem.deployment.shape(settings)
        movable = floor and shape.length not in (0, floor) and problem.space.may_change(knobs.LENGTH)
        if movable and (shape.length < (floor or 0) or not search.rules.fits(shape)):
            return problem.tidy(settings | {knobs.LENGTH: floor})
        return settings

    def measure(self, send: Send, task: Task) -> Measurement:
        return send(task.workload, task.give_up_after)

    def seconds_to_measure(self, workload: Workload, like: Measurement, confirms: bool) -> float | None:
        """How long it takes to measure a launch like the one that gave this measurement. None if that does not tell."""
        return like.seconds

    def finish_trial(self, server: TrialServer, settings: Settings, measurements: Sequence[Measurement]) -> Measured:
        """The trial, once its workload is measured. A length of `auto` is written out, unless it is the user's own."""
        length = server.context
        if not server.shape.length and knobs.LENGTH in settings:
            length = self.fitted_length(server)
            settings = server.problem.tidy(settings | {knobs.LENGTH: length})
        return Measured(settings, Outcome(measurements=measurements, context=length))

    def trial_prompt(self, context: int) -> int:
        """The length of the long prompt that `finish_trial` sends, for estimating its time."""
        return 0

    def fitted_length(self, server: TrialServer) -> int:
        if (length := self.usable_length(server.capacity, server.context)) < 16:
            evidence = f"The cache holds {server.capacity} tokens, too few for {self.streams} requests."
            raise TrialFailedError(Failure(cause=Cause.KV_CACHE_TOO_SMALL, evidence=evidence))
        return length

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

    def layout_gain(self, shape: Shape) -> float:
        """The logarithm of the factor by which several engines multiply the speed of one."""
        return math.log(shape.engines // shape.replicas) * self.compares_layouts

    def mean_speed(self, measurements: Sequence[Measurement], gpus: int = 1) -> float:
        return geometric_mean(map(self.speed, measurements)) / self.gpus_charged(gpus)

    def speed_ratio(self, ours: Sequence[Measurement], theirs: Sequence[Measurement]) -> float:
        """The ratio of two whole servers' speeds, whatever GPUs they have."""
        return self.mean_speed(ours) / self.mean_speed(theirs)

    def score(self, outcome: Outcome, gpus: int) -> float | None:
        return None if outcome.status in ("failed", "abandoned") else self.score_of_served(outcome, gpus)

    def score_of_served(self, outcome: Outcome, gpus: int) -> float | None:
        return self.mean_speed(outcome.measurements, gpus)

    # How it ranks: by merit, and at equal merits by speed.

    def merit(self, trial: Trial) -> float:
        """The logarithm of a figure that has no noise, if the objective has one."""
        return 0

    def expected_merit(self, posterior: "Posterior", shape: Shape) -> float:
        return 0

    def expected_gains(self, posterior: "Posterior", points: Sequence["Features"], in_speed: "Array") -> "Array":
        """The acquisition function: the improvement on the leader to expect of each point, as a logarithm."""
        return in_speed

    def starting_points(self, problem: "Problem", leader: Settings) -> list[Settings]:
        """Settings that may beat the leader, and are several changes away from it."""
        shape = problem.deployment.shape(leader)
        # The same cards, split the other way.
        swapped = {knobs.TENSOR_PARALLEL: shape.model_shards // shape.tensor_parallel}
        swapped[knobs.PIPELINE_PARALLEL] = shape.tensor_parallel
        offered = all(degree in problem.choices(name, leader) for name, degree in swapped.items())
        return [problem.moved_to(leader, Limits(shape.seqs, _LEAN_STEP)), *[problem.tidy(leader | swapped)] * offered]

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        """The trial with the best score. The search chooses its finalists with more care."""
        pick = max if self.direction == "maximize" else min
        return pick((t for t in trials if t.status == "complete"), key=lambda t: t.score or 0, default=None)

    # How it proves.

    def exact_ratio(self, trial: Trial, reference: Trial) -> float | None:
        """The gain, where it lies in the merit and so needs no boots to make it sure."""
        lead = self.merit(trial) - self.merit(reference)
        return math.exp(lead) if abs(lead) > _EQUAL_MERIT else None

    def context_floor(self, reference: Outcome | None) -> int:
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
