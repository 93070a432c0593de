"""A study as the user states it: the options of `autotune run`, or the same as a YAML file."""

import contextlib
import json
import os
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from autotune.errors import InputError
from autotune.files import check_characters, read_mapping, suggestion
from autotune.launch.flags import variable_text
from autotune.launch.read_config import config_words
from autotune.measure.workload import MOST_CONCURRENCY, MOST_REQUESTS, PRESETS
from autotune.search.objective import objective_class

AXES = ("model", "from_file", "workload", "objective", "vllm", "image")
"""The options of which a sweep takes several values."""
_PATH_KEYS = ("from", "space", "workload", "model", "out", "after")
_LONGEST_COMMAND, _MOST_TURNS = 100_000, 1000


def _text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).strip() if isinstance(value, int | float | str | os.PathLike) else value


def _texts(value: Any) -> Any:
    if isinstance(value, dict):
        return [f"{flag}={_listing(values)}" for flag, values in value.items()]
    return [value] if isinstance(value, str) else value


def _assignments(value: Any) -> Any:
    return (
        [f"{name}={variable_text(item)}" for name, item in value.items()] if isinstance(value, dict) else _texts(value)
    )


def _listing(values: Any) -> str:
    """A knob's values as `--tune` takes them. A number goes as its text, so that it stays as typed."""
    if isinstance(values, str):
        return values
    listed = values if isinstance(values, list | tuple) else [values]
    return ",".join(json.dumps(str(value) if isinstance(value, float) else value, default=str) for value in listed)


def _words(value: Any) -> Any:
    if isinstance(value, dict):
        return config_words(value)
    if isinstance(value, str) and len(value) > _LONGEST_COMMAND:
        raise ValueError(f"It is longer than the limit of {_LONGEST_COMMAND:,} characters")
    return (
        shlex.split(value) if isinstance(value, str) else [str(w) for w in value] if isinstance(value, list) else value
    )


def _variables(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: item if isinstance(item, str | None) else variable_text(item) for name, item in value.items()}


_Text = Annotated[str | None, BeforeValidator(_text)]
_Texts = Annotated[tuple[str, ...], BeforeValidator(_texts)]
_Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class StudySpec(BaseModel):
    """The options of a study. Each field is that of `autotune run` with the same name, as in docs/options.md."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: _Text = None
    from_file: _Text = None
    service: _Text = None
    var: Annotated[tuple[str, ...], BeforeValidator(_assignments)] = ()
    args: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    env: Annotated[dict[str, str | None], BeforeValidator(_variables)] = Field(default_factory=dict)
    vllm: _Text = None
    image: _Text = None
    gpu: _Text = None
    ray_address: _Text = None

    objective: Annotated[str, _Lower, AfterValidator(lambda name: objective_class(name).option)] = "throughput"
    per_gpu: bool = False
    capacity: Annotated[Literal["users", "rate"] | None, _Lower] = None
    slo: _Texts = ()
    min_context: _Text = None
    min_speed: float = Field(0.5, ge=0, le=1)
    headroom: _Text = None
    max_kl: float | None = Field(None, gt=0)
    soak: _Text = None

    space: _Text = None
    tune: _Texts = ()
    pin: _Texts = ()
    draft: _Texts = ()
    lossless: bool = False
    text_only: bool = False

    workload: _Text = None
    prompt_tokens: _Text = None
    output_tokens: _Text = None
    turns: int | None = Field(None, ge=1, le=_MOST_TURNS)
    turn_tokens: _Text = None
    shared_prefix: _Text = None
    concurrency: int | None = Field(None, ge=1, le=MOST_CONCURRENCY)
    requests: int | None = Field(None, ge=1, le=MOST_REQUESTS)
    rate: float | None = Field(None, gt=0, le=10_000)

    after: _Text = None
    budget: _Text = None
    trials: int | None = Field(None, ge=1)
    sampler: Annotated[Literal["guided", "tpe", "random", "grid"], _Lower] = "guided"
    seed: int = 0
    boot_each: bool = False
    patience: _Text = None
    wait: _Text = None
    out: _Text = None


def build_spec(options: dict[str, Any], file: Path | None = None, leave_out: Collection[str] = ()) -> StudySpec:
    """The options, on top of those of a study file."""
    stored = {name: value for name, value in (read_study_file(file) if file else {}).items() if name not in leave_out}
    for axis in (axis for axis in AXES if isinstance(stored.get(axis), list) and axis not in options):
        if len(stored[axis]) > 1:
            key = axis.removesuffix("_file")
            raise InputError(
                f"{file}: {key}: has several values, and a study has one. Use: autotune sweep --config {file}"
            )
    check_characters(options, "An option")
    check_characters(list(stored.values()), file)
    try:
        if "args" in stored and "args" in options:
            options = options | {"args": [*StudySpec(args=stored["args"]).args, *options["args"]]}
        return StudySpec(**stored | options)
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0])
        where = f"--{field.replace('_', '-')}" if field in options else f"{file}: {field.replace('_', '-')}:"
        shown = "" if field in ("args", "env", "var") else f" {first['input']}"
        raise InputError(f"{where}{shown} cannot be used. {first['msg'].removeprefix('Value error, ')}.") from None


@contextlib.contextmanager
def reading(option: str) -> Iterator[None]:
    """Names the option in a complaint about its value."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"--{option}: {error}.") from None


def read_study_file(file: Path) -> dict[str, Any]:
    fields = {name.replace("_", "-"): name for name in StudySpec.model_fields if name != "from_file"}
    fields["from"] = "from_file"
    options = {}
    for key, value in read_mapping(file).items():
        if key not in fields:
            hint = suggestion(key, fields) or " vLLM's own flags go under `args:`."
            raise InputError(f"{file}: unknown key {key!r}.{hint}")
        several = isinstance(value, list) and (fields[key] in AXES or key == "draft")
        value = [_located(file, key, each) for each in value] if several else _located(file, key, value)
        if value is not None:
            options[fields[key]] = value
    return options


def _located(file: Path, key: str, value: Any) -> Any:
    """A value of a study file. Paths are relative to the file, so that it works from any folder."""
    if not isinstance(value, str):
        return value
    beside = file.parent / os.path.expanduser(value)
    if key == "vllm" and "/" in value and os.path.isfile(beside):
        return shlex.quote(os.path.abspath(beside))
    there = os.path.isfile(beside) if key == "space" or value.lower() in PRESETS else os.path.exists(beside)
    is_path = key in ("from", "out") or there or value[:1] in ".~"
    return str(beside) if (key in _PATH_KEYS and is_path) or (key == "draft" and there) else value
