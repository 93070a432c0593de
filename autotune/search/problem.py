"""What is being searched, and the ways to move from one setting to another."""

import functools
import math
from typing import Any

from autotune.engine import deployment as knobs
from autotune.engine.deployment import Deployment, Settings
from autotune.engine.live_limits import Limits
from autotune.measure.workload import Workload
from autotune.record import Record
from autotune.search.objective import Objective
from autotune.search.space import Space


class Problem(Record):
    deployment: Deployment
    space: Space
    objective: Objective
    workload: Workload
    seed: int = 0
    boot_each: bool = False

    def tidy(self, settings: Settings) -> Settings:
        """Without the settings that change nothing, and those whose condition does not hold."""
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

    def snap(self, settings: Settings) -> Settings:
        """Move each knob that the user listed values for to the nearest of them."""
        moved = dict(settings)
        for name, knob in self.space.knobs.items():
            if knob.asked and (now := self.holds(name, settings)) not in knob.values:
                moved[name] = min(knob.values, key=functools.partial(_gap, now))
        return self.tidy(moved)

    def with_limits(self, settings: Settings, seqs: int | None, tokens: int | None) -> Settings:
        """Other batch limits under the same CUDA graphs, whose default sizes would follow the limits."""
        graphs = self.deployment.shape(settings).decode_graphs
        moved = settings | {knobs.SEQS: seqs, knobs.TOKENS: tokens}
        shape = self.deployment.shape(moved)
        if shape.decode_graphs != min(graphs, shape.tokens) and self.space.may_change(knobs.GRAPH_SIZE):
            moved[knobs.GRAPH_SIZE] = min(graphs, shape.tokens)
        return self.tidy(moved)

    def limits(self, settings: Settings) -> Limits:
        shape = self.deployment.shape(settings)
        return Limits(shape.seqs, shape.tokens)

    def gpus(self, settings: Settings) -> int:
        return self.deployment.shape(settings).gpus if self.deployment.gpus else 1

    @property
    def can_screen(self) -> bool:
        """Screening sees speed and not memory, and its hook needs the scheduler to itself."""
        given = self.deployment.given
        replicas = [given(knobs.DATA_PARALLEL), *self.choices(knobs.DATA_PARALLEL, {})]
        taken = given("scheduler-cls") or any((count or 1) > 1 for count in replicas)
        return not (self.boot_each or taken or self.objective.name == "context") and self._has_live_knobs

    @property
    def _has_live_knobs(self) -> bool:
        return knobs.SEQS in self.space.knobs or knobs.TOKENS in self.space.knobs

    @functools.cached_property
    def _own_limits(self) -> list[tuple[str, int]]:
        return list(zip((knobs.SEQS, knobs.TOKENS), self.limits({}), strict=True))


def _gap(one: Any, other: Any) -> float:
    numbers = all(type(value) in (int, float) and value > 0 for value in (one, other))
    return abs(math.log(one / other)) if numbers else math.inf
