"""Reading a space from YAML, or from `--tune`. Nothing in either is evaluated."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files import read_mapping, suggestion
from autotune.launch.flags import flag_name, typed_value, variable_text
from autotune.search.space import Knob, value_text

MOST_KNOBS = 64
MOST_VALUES = 256

# In a wheel the folder is inside the package; in a checkout it is beside it.
_PACKAGE = Path(__file__).parents[1]
BUILT_IN = next(path for path in (_PACKAGE / "search_spaces", _PACKAGE.parent / "search_spaces") if path.is_dir())
_KNOB_KEYS = ("values", "min", "max", "step", "factor", "when", "lossy")
_WORDS = {"true": True, "false": False, "null": None, "default": None}


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def read_space(name: str) -> dict[str, Knob]:
    """A built-in space by name, or a file."""
    built_in = name.lower() in built_in_names()
    path = BUILT_IN / f"{name.lower()}.yaml" if built_in else Path(name)
    if not path.exists():
        raise InputError(f"--space {name} is neither a built-in space nor a file.{suggestion(name, built_in_names())}")
    document = read_mapping(path)
    for key in document.keys() - {"knobs", "extends"}:
        hint = suggestion(key, ["knobs", "extends"])
        raise InputError(f"{path}: unknown key {key!r}. Flags go under `knobs:`, indented.{hint}")
    entries, base = document.get("knobs"), str(document.get("extends") or "").lower()
    if not isinstance(entries, dict) or not entries:
        raise InputError(f"{path} needs `knobs:`, mapping each flag to a list of values.")
    if len(entries) > MOST_KNOBS:
        raise InputError(f"{path} has {len(entries)} knobs; the limit is {MOST_KNOBS}.")
    if base and base not in built_in_names():
        raise InputError(f"{path}: `extends: {base}` must name a built-in space.{suggestion(base, built_in_names())}")
    knobs: dict[str, Knob] = {}
    for key, entry in entries.items():
        try:
            knob = _knob(knob_name(str(key)), entry, asked=name.lower() != "default")
        except ValueError as error:
            raise InputError(f"{path}, knob {key}: {error}.") from None
        if knobs.setdefault(knob.name, knob) is not knob:
            raise InputError(f"{path} has the knob {knob.name} twice, in two spellings. Keep one.")
    return (read_space(base) if base else {}) | knobs


def parse_tune(options: Sequence[str]) -> dict[str, Knob]:
    knobs: dict[str, Knob] = {}
    for option in options:
        typed, _, listed = option.partition("=")
        name = knob_name(typed)
        if not name or not listed.strip():
            raise InputError(f"--tune {option}: give a flag and its values, as in --tune max-num-seqs=16,64,256.")
        try:
            values = list(_listed_values(listed))
            if len(values) == 1 and isinstance(values[0], dict) and values[0].keys() & {"values", "min", "max"}:
                knobs[name] = _knob(name, values[0], asked=True)
            else:
                knobs[name] = _knob(name, [*(knobs[name].values if name in knobs else ()), *values], asked=True)
        except ValueError as error:
            raise InputError(f"--tune {option}: {error}.") from None
    return knobs


def _listed_values(listed: str) -> Iterator[Any]:
    """Between commas: JSON, the words for null, true and false, or else text."""
    rest: str | None = listed
    while rest is not None:
        if (rest := rest.lstrip()).startswith(("{", "[", '"')):
            value, end = json.JSONDecoder().raw_decode(rest)
            extra, comma, rest = rest[end:].partition(",")
            if extra.strip():
                raise ValueError(f"{extra.strip()!r} follows a JSON value without a comma")
        else:
            text, comma, rest = rest.partition(",")
            value = _WORDS.get(text.strip().lower(), text)
        yield value
        rest = rest if comma else None


def knob_name(typed: str) -> str:
    """A typed name as a knob's. `env.NAME`, or capitals with an underscore, is a variable, and all else a flag."""
    typed = typed.strip()
    if match := re.fullmatch(r"(?i:env)[.:](\w+)|((?:VLLM|NCCL|PYTORCH|CUDA|TORCH|OMP)_[A-Z0-9_]+)", typed):
        return f"env.{match[1] or match[2]}"
    head, dot, keys = typed.partition(".")
    return flag_name((head if head.lstrip("-") == "O" else head.lower()) + dot + keys)


def _knob(name: str, entry: Any, asked: bool) -> Knob:
    if not isinstance(entry, dict):
        entry = {"values": entry}
    entry = {str(key).lower(): value for key, value in entry.items()}
    for key in entry.keys() - _KNOB_KEYS:
        raise ValueError(f"unknown key {key!r}; use {', '.join(_KNOB_KEYS)}, and put JSON values in a list")
    if ("values" in entry) == ("min" in entry or "max" in entry):
        raise ValueError("give either `values` or a range with `min` and `max`")
    values = _values(name, entry["values"] if "values" in entry else _range(entry))
    if not 1 <= len(values) <= MOST_VALUES:
        raise ValueError(f"it has {len(values)} values; give from 1 to {MOST_VALUES}")
    conditions, lossy = entry.get("when", {}), entry.get("lossy", False)
    if not isinstance(conditions, dict):
        raise ValueError("`when` maps other knobs to their values, as in {enforce-eager: false}")
    when = {knob_name(str(key)): _values(knob_name(str(key)), allowed) for key, allowed in conditions.items()}
    lossy = values if lossy is True else _values(name, lossy) if lossy else ()
    return Knob(name=name, values=values, when=when, lossy=lossy, asked=asked)


def _values(name: str, listed: Any) -> tuple[Any, ...]:
    values = [_value(name, value) for value in (listed if isinstance(listed, list) else [listed])]
    try:
        return tuple({value_text(value): value for value in values}.values())
    except TypeError:
        raise ValueError("a value is not text, a number, true, false, null or JSON; put it in quotes") from None


def _value(name: str, value: Any) -> Any:
    if name.startswith("env."):
        return None if value in (None, "default") else variable_text(value)
    if isinstance(value, dict | list | bool | None):
        return json.loads(json.dumps(value, default=str))
    if not (text := str(value).strip()):
        raise ValueError("a value is empty")
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if name.endswith(("attention-backend", "cudagraph_mode")) and text.lower() != "auto":
        return text.upper()
    if "." in name and not text.startswith("{"):
        # Inside JSON, unlike on a command line, a number and its text differ.
        with contextlib.suppress(ValueError):
            return json.loads(json.dumps(json.loads(text), allow_nan=False))
    return text.lower() if name.endswith(("-backend", "dtype")) else typed_value(name, text)


def _range(entry: dict[str, Any]) -> list[float]:
    low, high, factor = entry.get("min"), entry.get("max"), entry.get("factor")
    step = entry.get("step", None if factor else 1)
    numbers: list[Any] = [low, high, factor or step]
    if any(isinstance(number, bool) or not isinstance(number, int | float) for number in numbers) or (factor and step):
        raise ValueError("a range needs numbers for `min`, `max`, and one of `step` and `factor`")
    low, high, stride = numbers
    if low > high or stride <= (1 if factor else 0) or (factor and low <= 0):
        raise ValueError("a range needs min <= max, and a step above 0 or a factor above 1 from a min above 0")
    if not factor and "step" not in entry and not (isinstance(low, int) and isinstance(high, int)):
        raise ValueError("a range of fractions needs a `step`")
    count = int((math.log(high / low, stride) if factor else (high - low) / stride) + 1e-9) + 1
    if count > MOST_VALUES:
        raise ValueError(f"the range has {count} values and the limit is {MOST_VALUES}; take a larger step")
    values = [low * stride**index if factor else low + stride * index for index in range(count)]
    return [round(value) if factor and isinstance(low, int) else round(value, 9) for value in values]
