"""Cutting a space to what this GPU, checkpoint and install can use, with the reason for each cut."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.engine.environment import NOT_FOR_TRIALS
from autotune.engine.knobs import Settings
from autotune.engine.removed import REMOVED_FLAGS
from autotune.engine.spelling import can_spell, check_value, full_flag_name, is_inverse
from autotune.errors import InputError
from autotune.files import suggestion
from autotune.launch.container_command import overwrites_variable
from autotune.launch.secret_signs import hide_by_form, is_secret
from autotune.launch.secrets import SECRET_FLAGS
from autotune.search.space import Knob, LeftOut, Space, value_text
from autotune.search.space_file import knob_name, read_space

_NOT_TUNABLE = (
    "host",
    "port",
    "model",
    "config",
    "scheduler-cls",
    *SECRET_FLAGS,
    *(f"env.{name}" for name in NOT_FOR_TRIALS),
)


def cut_space(
    listed: dict[str, Knob], deployment: Deployment, traffic: knobs.Traffic, pins: Collection[str], lossless: bool
) -> Space:
    pinned = {_known_name(knob_name(pin), deployment, f"--pin {pin}") for pin in pins}
    kept, left_out = {}, []
    for knob in (_spelled_out(knob, deployment) for knob in listed.values()):
        if {knob.name, knob.name.partition(".")[0]} & pinned:
            left_out.append(LeftOut(knob=knob.name, values=(), reason="pinned"))
            continue
        if reason := _why_not_knob(knob, deployment, traffic):
            left_out.append(LeftOut(knob=knob.name, values=(), reason=reason))
            continue
        refused: dict[str, list[Any]] = defaultdict(list)
        for value in knob.values:
            lossy = lossless and is_lossy({knob.name: value}, {knob.name: knob}, deployment)
            refused["lossy, and --lossless is set" if lossy else _why_not_value(knob.name, value, deployment)] += [
                value
            ]
        usable = refused.pop("", [])
        left_out += [LeftOut(knob=knob.name, values=values, reason=reason) for reason, values in refused.items()]
        own = deployment.value({}, knob.name)
        if not knob.asked and value_text(own) not in map(value_text, usable) and _can_keep(knob, deployment):
            usable.insert(0, own)
        if [value_text(value) for value in usable] not in ([], [value_text(own)]):
            kept[knob.name] = knob.but(values=tuple(usable))
    return Space(knobs=kept, left_out=tuple(left_out), pinned=sorted(pinned), lossless=lossless)


def is_lossy(settings: Settings, space: dict[str, Knob], deployment: Deployment) -> bool:
    """Whether the settings give up precision that the user's launch has."""
    return any(
        knobs.spec_of(name).is_lossy(value, deployment)
        or (name in space and value in space[name].lossy and value != deployment.value({}, name))
        for name, value in settings.items()
    )


def _can_keep(knob: Knob, deployment: Deployment) -> bool:
    return knob.name != knobs.TENSOR_PARALLEL or deployment.has_room_for({})


def _known_name(name: str, deployment: Deployment, setting: str) -> str:
    """The install's name for a knob. One that only other versions have passes, and is cut later."""
    if name.startswith("env.") or name == knobs.REPLICAS:
        return name
    if full := full_flag_name(name, deployment.install):
        return full
    if name in REMOVED_FLAGS or name in read_space("default"):
        return name
    hint = suggestion(name, deployment.install.flags) or " For an environment variable, write env.NAME."
    raise InputError(f"{setting}: vLLM {deployment.install.version} has no flag --{name}.{hint}")


def _spelled_out(knob: Knob, deployment: Deployment) -> Knob:
    name = _known_name(knob.name, deployment, f"The knob {knob.name}")
    texts = [value_text(value) for value in knob.values]
    named_as_secret = is_secret(name) and any(is_secret(name, text) for text in texts)
    if name in _NOT_TUNABLE or named_as_secret or any(hide_by_form(text) != text for text in texts):
        raise InputError(f"The knob {name} cannot be tuned: the study sets it, or it is a secret. Remove it.")
    flag = deployment.install.flags.get(name)
    if flag and flag.switch and not all(isinstance(value, bool | None) for value in knob.values):
        raise InputError(f"The knob {name} is a switch: its values are true and false, not {list(knob.values)}.")
    when = {_known_name(other, deployment, f"The condition on {name}"): allowed for other, allowed in knob.when.items()}
    if is_inverse(knob.name, name):
        knob = knob.but(values=_inverted(knob.values), lossy=_inverted(knob.lossy))
    return knob.but(name=name, values=tuple(check_value(name, value) for value in knob.values), when=when)


def _inverted(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value if value is None else not value for value in values)


def _why_not_knob(knob: Knob, deployment: Deployment, traffic: knobs.Traffic) -> str:
    spec, container = knobs.spec_of(knob.name), deployment.launch.container
    if container and knob.name.startswith("env.") and overwrites_variable(container, knob.name[4:]):
        return "the container's entry point sets its own value; move that to the container's environment"
    by_default = "" if knob.asked else spec.why_not_by_default(deployment) or spec.why_not_for(traffic)
    return by_default or spec.why_not(deployment)


def _why_not_value(name: str, value: Any, deployment: Deployment) -> str:
    if value is None:
        return ""
    return can_spell(name, value, deployment) or knobs.spec_of(name).why_not_value(value, deployment)
