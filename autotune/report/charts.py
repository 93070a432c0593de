"""The geometry of scatter plots. The templates draw them as inline SVG, so that a page needs no network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_WIDTH, _HEIGHT = 460, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 34, 12, 46


class Dot(NamedTuple):
    x: float
    y: float
    label: str
    role: str = ""
    """`winner` or `baseline` for a dot that is drawn larger, and otherwise empty."""
    confirmed: bool = False
    lossy: bool = False
    misses: bool = False
    """Whether it misses a limit."""
    name: str = ""
    """A short name to write beside it."""


class Limit(NamedTuple):
    x: float
    label: str


class Axis:
    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values), max(values)
        margin = (high - low) * 0.05 or abs(high) * 0.1 or 1
        low, high = max(low - margin, 0), high + margin
        magnitude = 10 ** math.floor(math.log10((high - low) / 4))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * 4 >= high - low)
        self.ticks: list[float] = [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
        self.start, self.end = start, end

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    note: str
    x_name: str
    y_name: str
    dots: Sequence[Dot]
    line: Sequence[Dot] = ()
    """The dots through which a line is drawn in steps."""
    limits: Sequence[Limit] = ()
    width, height = _WIDTH, _HEIGHT

    def axes(self) -> tuple[Axis, Axis]:
        dots = (*self.dots, *self.line)
        across = Axis([each.x for each in dots] + [limit.x for limit in self.limits], _LEFT, _WIDTH - _RIGHT)
        return across, Axis([dot.y for dot in dots], _HEIGHT - _BOTTOM, _TOP)

    def shows_something(self, least_dots: int = 4) -> bool:
        """Whether it has enough dots, which differ along both axes. A table says the rest better."""
        sides = [dot.x for dot in self.dots], [dot.y for dot in self.dots]
        return len(self.dots) >= least_dots and all(max(side) > 1.02 * min(side) for side in sides)
