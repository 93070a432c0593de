"""The candidates of a study: knobs and their values."""

import functools
import json
from collections.abc import Iterable
from typing import Any

from pydantic import Field

from autotune.engine.knobs import SPECULATION
from autotune.record import Record

_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Knob(Record):
    name: str
    values: tuple[Any, ...]
    when: dict[str, tuple[Any, ...]] = Field(default_factory=dict)
    """The knob is set only while each of these others has one of the listed values."""
    lossy: tuple[Any, ...] = ()
    """The values that may change the model's answers."""
    asked: bool = False
    """The user named it, and so expects each value to be tried."""


class LeftOut(Record):
    knob: str
    values: tuple[Any, ...]
    """The values that are left out. Empty where the whole knob is."""
    reason: str


class Space(Record):
    knobs: dict[str, Knob]
    left_out: tuple[LeftOut, ...] = ()
    pinned: tuple[str, ...] = ()
    lossless: bool = False

    def may_change(self, knob: str) -> bool:
        return knob not in self.pinned and knob.partition(".")[0] not in self.pinned


def value_text(value: Any) -> str:
    """A value as text, which also tells values apart where Python does not, such as True and 1."""
    return _json(value) if isinstance(value, dict | list | tuple) else _scalar_text(value)


@functools.lru_cache(maxsize=4096, typed=True)
def _scalar_text(value: str | float | None) -> str:
    return value if isinstance(value, str) else _json(value)


def shown_value(value: Any, knob: str = "") -> str:
    unset = "off" if knob == SPECULATION else "default"
    return unset if value is None else value_text(value)


def shown_values(values: Iterable[Any], knob: str, separator: str = ", ") -> str:
    return separator.join(shown_value(value, knob) for value in values)


def describe_settings(settings: dict[str, Any]) -> str:
    shown = (f"{knob}={shown_value(value, knob)}" for knob, value in settings.items())
    return " ".join(shown) or "the launch as given"
