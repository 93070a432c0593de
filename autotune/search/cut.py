"""Cutting a space to what this GPU, checkpoint and install can use, with the reason for each cut."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from autotune.engine import deployment as knobs
from autotune.engine import kernels
from autotune.engine.deployment import Deployment
from autotune.engine.removed import REMOVED_FLAGS
from autotune.engine.spelling import can_spell, check_value, full_flag_name
from autotune.errors import InputError
from autotune.files import suggestion
from autotune.launch.container_command import overwrites_variable
from autotune.launch.secret_signs import hide_by_form, is_secret
from autotune.launch.secrets import SECRET_FLAGS
from autotune.search.space import Knob, LeftOut, Space, value_text
from autotune.search.space_file import knob_name, read_space

_GPU_ONLY = (*kernels.KERNEL_KNOBS, knobs.GRAPH_MODE, knobs.GRAPH_SIZE, knobs.SHARE)
_NOT_TUNABLE = ("host", "port", "model", "config", "scheduler-cls", "env.CUDA_VISIBLE_DEVICES", *SECRET_FLAGS)


def cut_space(
    listed: dict[str, Knob], deployment: Deployment, pins: Collection[str], lossless: bool, text_only: bool
) -> Space:
    if text_only and deployment.checkpoint.multimodal:
        listed = {knobs.TEXT_ONLY: Knob(name=knobs.TEXT_ONLY, values=(False, True))} | listed
    pinned = {_known_name(knob_name(pin), deployment, f"--pin {pin}") for pin in pins}
    kept, left_out = {}, []
    for knob in (_spelled_out(knob, deployment) for knob in listed.values()):
        if {knob.name, knob.name.partition(".")[0]} & pinned:
            left_out.append(LeftOut(knob=knob.name, values=(), reason="pinned"))
            continue
        if reason := _why_not_knob(knob, deployment):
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


def is_lossy(settings: knobs.Settings, space: dict[str, Knob], deployment: Deployment) -> bool:
    """Whether the settings give up precision that the user's launch has."""
    marked = any(
        value in space[name].lossy and value != deployment.value({}, name)
        for name, value in settings.items()
        if name in space
    )
    quantizes = settings.get("quantization") not in (None, deployment.given("quantization"))
    return marked or deployment.coarsens_kv(settings) or (quantizes and deployment.checkpoint.format == "none")


def _can_keep(knob: Knob, deployment: Deployment) -> bool:
    return knob.name != knobs.TENSOR_PARALLEL or deployment.shape({}).gpus <= deployment.widest


def _known_name(name: str, deployment: Deployment, setting: str) -> str:
    """The install's name for a knob. One that only other versions have passes, and is cut later."""
    if name.startswith("env."):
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
    return knob.but(name=name, values=tuple(check_value(name, value) for value in knob.values), when=when)


def _why_not_knob(knob: Knob, deployment: Deployment) -> str:
    name, checkpoint = knob.name, deployment.checkpoint
    if not deployment.gpus and not knob.asked:
        if name in _GPU_ONLY:
            return "there is no GPU"
        if name == knobs.EAGER:
            return "a CPU has no CUDA graphs, and compiling takes minutes; add it with --tune"
        if name == knobs.KV_DTYPE:
            return "on a CPU, fp8 needs AVX-512; add it with --tune"
    container = deployment.launch.container
    if container and name.startswith("env.") and overwrites_variable(container, name[4:]):
        return "the container's entry point sets its own value; move that to the container's environment"
    if name == knobs.SHARE and deployment.given(knobs.KV_BYTES):
        return f"--{knobs.KV_BYTES} fixes the size of the cache"
    if name == knobs.MOE and checkpoint.layers and not checkpoint.moe:
        return "the model has no experts"
    if name == knobs.MOE and checkpoint.format == "int_weights" and (deployment.install.minor or 99) <= 22:
        return f"vLLM {deployment.install.version} ignores it for integer weights"
    if name == knobs.LINEAR and checkpoint.format == "none" and not knob.asked:
        return "the weights are not quantized"
    return ""


def _why_not_value(name: str, value: Any, deployment: Deployment) -> str:
    checkpoint = deployment.checkpoint
    if reason := can_spell(name, value, deployment):
        return reason
    if name in kernels.KERNEL_KNOBS and deployment.gpus and value:
        return kernels.why_not(name, str(value).lower(), checkpoint, deployment.gpus[0].sm)
    if name == knobs.KV_DTYPE and value == "fp8" and checkpoint.quantized_kv and not deployment.given(name):
        return "the checkpoint already asks for it"
    if name == knobs.TENSOR_PARALLEL and value:
        if deployment.shape({name: value}).gpus > deployment.widest:
            return "needs more GPUs than the study has"
        if checkpoint.heads % value or (checkpoint.kv_heads % value and value % checkpoint.kv_heads):
            return f"does not divide the model's {checkpoint.heads} heads and {checkpoint.kv_heads} KV heads"
    if name == knobs.SHARE and value and deployment.gpus:
        free = min(gpu.free_bytes / gpu.total_bytes for gpu in deployment.gpus)
        return f"only {free:.0%} of the GPU's memory is free" if value > free else ""
    if name == knobs.SPECULATION and isinstance(value, dict) and value.get("method") == "mtp":
        return "" if checkpoint.mtp else "the checkpoint has no prediction layers"
    if name == knobs.LENGTH and isinstance(value, int) and value > checkpoint.max_length > 0:
        return f"above the model's maximum of {checkpoint.max_length}"
    return ""
