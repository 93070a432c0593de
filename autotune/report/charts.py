"""Small charts as inline SVG, so that the report needs no script library and no network."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 460, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 34, 12, 46


class Dot(NamedTuple):
    x: float
    y: float
    label: str
    role: str = ""
    """`best` or `baseline` for a dot that is drawn larger, and otherwise empty."""
    misses: bool = False
    """Whether it misses a limit, and so is drawn hollow."""


class Limit(NamedTuple):
    x: float
    label: str


class _Axis:
    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values), max(values)
        margin = (high - low) * 0.05 or abs(high) * 0.1 or 1
        low, high = max(low - margin, 0), high + margin
        magnitude = 10 ** math.floor(math.log10((high - low) / 4))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * 4 >= high - low)
        self.ticks: list[float] = [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
        self._start, self._end = start, end

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self._start + share * (self._end - self._start), 1)


def scatter(dots: Sequence[Dot], line: Sequence[Dot], x_name: str, y_name: str, limits: Sequence[Limit] = ()) -> str:
    """A scatter plot as SVG. `line` is drawn in steps, through its dots in their order."""
    across = _Axis([dot.x for dot in (*dots, *line)] + [limit.x for limit in limits], _LEFT, _WIDTH - _RIGHT)
    up = _Axis([dot.y for dot in (*dots, *line)], _HEIGHT - _BOTTOM, _TOP)
    parts = []
    for tick in up.ticks:
        y = up.place(tick)
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{tick:,.10g}</text>')
    for tick in across.ticks:
        parts.append(f'<text x="{across.place(tick)}" y="{_HEIGHT - _BOTTOM + 17}">{tick:,.10g}</text>')
    parts.append(f'<text x="{(_LEFT + _WIDTH - _RIGHT) / 2}" y="{_HEIGHT - 6}">{escape(x_name)}</text>')
    parts.append(f'<text transform="translate(12 {(_HEIGHT - _BOTTOM) / 2}) rotate(-90)">{escape(y_name)}</text>')
    if line:
        steps = "".join(f"H{across.place(dot.x)}V{up.place(dot.y)}" for dot in line[1:])
        parts.append(f'<path class="front" d="M{across.place(line[0].x)} {up.place(line[0].y)}{steps}"/>')
    for row, limit in enumerate(limits):
        x, side = across.place(limit.x), "start" if across.place(limit.x) < _WIDTH / 2 else "end"
        parts.append(f'<path class="limit" d="M{x} {_TOP}V{_HEIGHT - _BOTTOM}"/>')
        parts.append(f'<text x="{x}" y="{_TOP + 10 + 14 * row}" text-anchor="{side}">{escape(limit.label)}</text>')
    for dot in sorted(dots, key=lambda dot: bool(dot.role)):
        where = f'cx="{across.place(dot.x)}" cy="{up.place(dot.y)}" r="{7 if dot.role else 4}"'
        parts.append(
            f'<circle class="{dot.role}{" misses" * dot.misses}" {where}><title>{escape(dot.label)}</title></circle>'
        )
    name = escape(f"{y_name} against {x_name}")
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{name}">{"".join(parts)}</svg>'
