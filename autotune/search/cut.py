"""Cutting a space to what this GPU, checkpoint and install can use, with the reason for each cut."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.engine.environment import NOT_FOR_TRIALS
from autotune.engine.kernels import is_kernel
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
    listed = spelled_out(listed, deployment)
    for knob in listed.values():
        if {knob.name, knob.name.partition(".")[0]} & pinned:
            left_out.append(LeftOut(knob=knob.name, values=(), reason="pinned"))
            continue
        if reason := _why_not_knob(knob, deployment, traffic):
            left_out.append(LeftOut(knob=knob.name, values=(), reason=reason))
            continue
        refused: dict[str, list[Any]] = defaultdict(list)
        partners = _partners(knob.name, {n: k for n, k in listed.items() if n not in pinned}, deployment)
        for value in knob.values:
            lossy = lossless and is_lossy({knob.name: value}, {knob.name: knob}, deployment)
            reason = "lossy, and --lossless is set" if lossy else _why_not_value(knob.name, value, deployment)
            refused[reason or _why_not_by_dry_run(knob.name, value, partners, deployment)].append(value)
        usable = refused.pop("", [])
        left_out += [LeftOut(knob=knob.name, values=values, reason=reason) for reason, values in refused.items()]
        own = deployment.value({}, knob.name)
        if not knob.asked and value_text(own) not in map(value_text, usable) and _can_keep(knob, deployment):
            usable.insert(0, own)
        if [value_text(value) for value in usable] not in ([], [value_text(own)]):
            kept[knob.name] = knob.but(values=tuple(usable))
    return Space(knobs=kept, left_out=tuple(left_out), pinned=sorted(pinned), lossless=lossless)


def spelled_out(listed: dict[str, Knob], deployment: Deployment) -> dict[str, Knob]:
    """The knobs under the install's own names, with their values checked."""
    return {knob.name: knob for knob in (_spelled_out(knob, deployment) for knob in listed.values())}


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


def _partners(name: str, listed: dict[str, Knob], deployment: Deployment) -> list[Settings]:
    """The settings beside which a knob may be tried. An attention backend and a cache type are judged together."""
    other = {knobs.ATTENTION: knobs.KV_DTYPE, knobs.KV_DTYPE: knobs.ATTENTION}.get(name, "")
    values = listed[other].values if other in listed and deployment.gpus else ()
    return [{}, *({other: value} for value in values if not _why_not_value(other, value, deployment))]


def _why_not_by_dry_run(name: str, value: Any, partners: list[Settings], deployment: Deployment) -> str:
    """Why a value is of no use beside any partner: vLLM refuses it, or takes other kernels in its place."""

    def why_not(settings: Settings) -> str:
        if refusal := deployment.refusal(name, settings):
            return f"vLLM refuses it: {refusal}"
        automatic = knobs.spec_of(name).default
        if name == knobs.KV_DTYPE or value == automatic or not (kernels := deployment.kernels(name, settings)):
            return ""
        by_itself = deployment.kernels(name, settings | {name: automatic})
        ignored = kernels == by_itself and not any(is_kernel(str(value), kernel) for kernel in kernels)
        return "vLLM has no such kernel for these layers, and takes its own choice" * ignored

    reasons = [why_not(partner | {name: value}) for partner in partners]
    return reasons[0] * all(reasons)
