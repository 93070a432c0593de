"""What is being searched, and the ways to move from one setting to another."""

import functools
import math
from typing import Any

from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.engine.knobs import Settings
from autotune.engine.live_limits import Limits
from autotune.engine.shape import Shape
from autotune.measure.workload import Workload
from autotune.record import Record
from autotune.search.earlier import Earlier
from autotune.search.objective import AnyObjective
from autotune.search.space import Space


class Problem(Record):
    deployment: Deployment
    space: Space
    objective: AnyObjective
    workload: Workload
    seed: int = 0
    boot_each: bool = False
    sampler: str = "guided"
    earlier: Earlier = Earlier()

    @functools.cached_property
    def only_for_host(self) -> frozenset[str]:
        """The knobs that can only relieve the host, unless the user has listed them."""
        return frozenset(n for n, knob in self.space.knobs.items() if knobs.spec_of(n).only_host and not knob.asked)

    def tidy(self, settings: Settings) -> Settings:
        """The settings without those that change nothing, and those whose condition does not hold."""
        value, kept = self.deployment.value, {}
        for name, chosen in sorted(settings.items()):
            knob = self.space.knobs.get(name)
            if knob and any(value(settings, other) not in allowed for other, allowed in knob.when.items()):
                continue
            if value(settings, name) != value({}, name) and (name, chosen) not in self._own_limits:
                kept[name] = chosen
        return kept

    def choices(self, name: str, settings: Settings) -> tuple[Any, ...]:
        """The knob's values; for a knob outside the space, the one in force."""
        knob = self.space.knobs.get(name)
        return knob.values if knob else (self.deployment.value(settings, name),)

    def holds(self, name: str, settings: Settings) -> Any:
        """The knob's value in force, with the batch limits that vLLM defaults to filled in."""
        if name in (knobs.SEQS, knobs.TOKENS):
            shape = self.deployment.shape(settings)
            return shape.seqs if name == knobs.SEQS else shape.tokens
        return self.deployment.value(settings, name)

    def in_force(self, name: str, settings: Settings) -> Any:
        """The same, with the defaults of the graph size and the memory share filled in too."""
        if (held := self.holds(name, settings)) is None and name == knobs.GRAPH_SIZE:
            return self.deployment.graph_size(settings)
        return self.deployment.shape(settings).share if name == knobs.SHARE else held

    def snap(self, settings: Settings) -> Settings:
        """Move each knob that the user listed values for to the nearest of them."""
        moved = dict(self._with_real_limits(settings))
        for name, knob in self.space.knobs.items():
            if knob.asked and self.holds(name, settings) not in knob.values:
                moved[name] = self.nearest(name, settings)
        return self.tidy(moved)

    def _with_real_limits(self, settings: Settings) -> Settings:
        """The opposite of `as_screened`. Any other change needs a compilation anyway, and real limits free memory."""
        own = [name for name in knobs.LOWER_LIMITS if name in settings and name not in self.space.knobs]
        if not own:
            return settings
        shape, rest = self.deployment.shape(settings), {name: v for name, v in settings.items() if name not in own}
        return self.moved_to(rest, Limits(shape.admitted, shape.scheduled))

    def as_screened(self, settings: Settings, booted: Settings) -> Settings | None:
        """A plain launch that is exactly what was screened, and shares its compilation. None if vLLM has no way to."""
        deployment = self.deployment
        if deployment.drafting(settings) != deployment.drafting(booted):
            return None
        limits = zip(knobs.LOWER_LIMITS, self.limits(settings), self.limits(booted), strict=False)
        lower = {flag: own for flag, own, most in limits if own < most}
        # An image that is larger than a step might never be scheduled, where a real limit would refuse the launch.
        has_images = deployment.checkpoint.multimodal and not deployment.value(settings, knobs.TEXT_ONLY)
        if not all(flag in deployment.install.flags and self.space.may_change(flag) for flag in lower):
            return None
        if has_images and knobs.SCHEDULED_TOKENS in lower:
            return None
        return self.tidy(booted | {name: settings[name] for name in (knobs.LENGTH,) if name in settings} | lower)

    def nearest(self, name: str, settings: Settings) -> Any:
        """The value of the knob's list that is nearest to the one in force."""
        held, values = self.holds(name, settings), self.space.knobs[name].values
        return held if held in values else min(values, key=functools.partial(_gap, held))

    def with_limits(self, settings: Settings, seqs: int | None, tokens: int | None) -> Settings:
        """The settings with other batch limits, under the same CUDA graphs. Their default would follow the limits."""
        deployment, moved = self.deployment, settings | {knobs.SEQS: seqs, knobs.TOKENS: tokens}
        kept, shape = min(deployment.graph_size(settings), deployment.shape(moved).tokens), deployment.shape(moved)
        if shape.decode_graphs and deployment.graph_size(moved) != kept and self.space.may_change(knobs.GRAPH_SIZE):
            moved[knobs.GRAPH_SIZE] = kept
        return self.tidy(moved)

    def moved_to(self, settings: Settings, limits: Limits) -> Settings:
        """The same, but a limit that does not change stays as the settings have it, which may be unset."""
        own, value = self.limits(settings), self.deployment.value
        seqs = value(settings, knobs.SEQS) if limits.seqs == own.seqs else limits.seqs
        tokens = value(settings, knobs.TOKENS) if limits.tokens == own.tokens else limits.tokens
        return self.with_limits(settings, seqs, tokens)

    def limits(self, settings: Settings) -> Limits:
        shape = self.deployment.shape(settings)
        return Limits(shape.seqs, shape.tokens)

    def gpus(self, settings: Settings) -> int:
        """The number of GPUs of one server."""
        return self.deployment.shape(settings).gpus if self.deployment.gpus else 1

    def load_share(self, shape: Shape) -> float:
        """How many times the workload this layout is given, on all its GPUs."""
        return shape.all_gpus / self.deployment.shape({}).all_gpus if self.objective.compares_layouts else 1

    def offered(self, workload: Workload, shape: Shape) -> int:
        """The most requests that one engine of this layout has at once."""
        return math.ceil(workload.in_flight * self.load_share(shape) / shape.engines)

    def with_replicas(self, settings: Settings) -> Settings:
        """The settings with as many replicas as fill the GPUs, where layouts are compared."""
        space, deployment = self.space, self.deployment
        fills = (
            self.objective.compares_layouts and space.may_change(knobs.REPLICAS) and knobs.REPLICAS not in space.knobs
        )
        if not (fills and len(deployment.gpus) > 1):
            return settings
        return self.tidy(settings | {knobs.REPLICAS: max(deployment.widest // self.gpus(settings), 1)})

    @property
    def must_leave_room(self) -> bool:
        """Whether even the launch's own memory share may be too high: for a headroom, or for a host that shares it."""
        return bool(self.objective.headroom) or any(gpu.unified for gpu in self.deployment.gpus)

    @property
    def can_screen(self) -> bool:
        """Whether batch limits can be screened. That shows no memory, and needs the scheduler to itself."""
        taken = self.deployment.given("scheduler-cls") or (self.deployment.given(knobs.DATA_PARALLEL) or 1) > 1
        taken = taken or any(map(self.deployment.given, knobs.LOWER_LIMITS))
        live = self.can_screen_depths or any(knobs.spec_of(name).live for name in self.space.knobs)
        return live and self.objective.scores_workload and not (self.boot_each or taken)

    @property
    def can_screen_depths(self) -> bool:
        """Whether a drafter's depths can be screened. Before vLLM 0.35, that would cost the server its full graphs."""
        return (
            knobs.SPECULATION in self.space.knobs and self.deployment.install.is_from(35) and bool(self.deployment.gpus)
        )

    @property
    def can_import_ahead(self) -> bool:
        return bool(self.deployment.install.python) and not self.boot_each

    @functools.cached_property
    def _own_limits(self) -> list[tuple[str, int]]:
        return list(zip((knobs.SEQS, knobs.TOKENS), self.limits({}), strict=False))


def _gap(one: Any, other: Any) -> float:
    numbers = all(type(value) in (int, float) and value > 0 for value in (one, other))
    return abs(math.log(one / other)) if numbers else math.inf
