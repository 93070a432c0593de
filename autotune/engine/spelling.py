"""Spelling a launch and its settings for the installed version, by the flags that it has."""

from typing import Any

from autotune.engine import deployment as knobs
from autotune.engine.deployment import Deployment, Settings
from autotune.engine.install import Install
from autotune.engine.removed import REMOVED_FLAGS, dead_variables
from autotune.errors import InputError
from autotune.files import suggestion
from autotune.launch.flags import with_nested
from autotune.launch.launch import Launch
from autotune.units import parse_count

_OLD_NVFP4_KERNELS = ("cutlass", "marlin", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_cudnn")
_COUNTS = (knobs.LENGTH, knobs.TOKENS, knobs.KV_BYTES, knobs.SEQS, knobs.GRAPH_SIZE)
_WHOLE_NUMBERS = (knobs.TENSOR_PARALLEL, "pipeline-parallel-size", knobs.DATA_PARALLEL)


def full_flag_name(name: str, install: Install) -> str | None:
    """vLLM also takes aliases and unique prefixes, but a later version may not."""
    head, dot, keys = name.partition(".")
    matches = [head] if head in install.flags else [flag for flag in install.flags if flag.startswith(head)]
    if len(matches) != 1:
        return None
    return (install.flags[matches[0]].alias_of or matches[0]) + dot + keys


def check_value(name: str, value: Any) -> Any:
    """The value of a flag that the tuner computes with, as a number."""
    try:
        if name in _COUNTS and value not in (knobs.AUTO, -1, None):
            value = parse_count(value)
    except ValueError as error:
        raise InputError(f"--{name}: {error}.") from None
    if value is None or (name == knobs.LENGTH and value in (knobs.AUTO, -1)):
        return value
    if name in (*_COUNTS, *_WHOLE_NUMBERS) and not (type(value) is int and value >= 1):
        raise InputError(f"--{name} {value}: give a whole number of at least 1.")
    if name == knobs.SHARE and not (type(value) in (int, float) and 0 < value <= 1):
        raise InputError(f"--{name} {value}: give a share above 0 and at most 1, such as 0.9.")
    return value


def adapt_launch(launch: Launch, install: Install) -> tuple[Launch, list[str]]:
    """The launch in the install's full flag names, less the flags that it no longer has, with notices."""
    args, notices = {}, dead_variables(launch, install.minor)
    for typed, value in launch.args.items():
        name = full_flag_name(typed, install)
        if name is None:
            close = suggestion(f"--{typed}", (f"--{flag}" for flag in install.flags))
            if close and typed not in REMOVED_FLAGS:
                raise InputError(f"vLLM {install.version} has no flag --{typed}.{close}")
            fix = REMOVED_FLAGS.get(typed, "check whether a newer flag replaces it")
            notices.append(f"Dropped --{typed}, which vLLM {install.version} does not have: {fix}.")
            continue
        flag = install.flags[name]
        if flag.switch and not isinstance(value, bool):
            raise InputError(f"--{typed} {value}: this flag takes no value. To switch it off, use --no-{name}.")
        if typed.startswith("disable-") and name.startswith("enable-"):
            value = not value
        if value is not False or flag.negatable:
            args[name] = check_value(name, value)
    return launch.but(args=args), notices


def can_spell(knob: str, value: Any, deployment: Deployment) -> str:
    """Why the install cannot be given this value; empty if it can."""
    install = deployment.install
    if knob.startswith("env.") or value is None:
        return ""
    flag = install.flags.get(knob.partition(".")[0])
    if flag is None:
        old_kernel = deployment.checkpoint.format == "nvfp4" and value in (knobs.AUTO, *_OLD_NVFP4_KERNELS)
        if (knob == knobs.LINEAR and old_kernel) or knob == knobs.GRAPH_SIZE:
            return ""
        return f"vLLM {install.version} has no such flag"
    if flag.choices and not {str(value), str(value).lower().replace("-", "_")} & set(flag.choices):
        return f"vLLM {install.version} has no such value"
    return ""


def launch_with(deployment: Deployment, settings: Settings) -> Launch:
    """The user's launch with these settings: what is booted, and what is exported."""
    flags, args, env = deployment.install.flags, deployment.launch.args, dict(deployment.launch.env)
    for knob, value in settings.items():
        if knob.startswith("env."):
            env.pop(knob[4:], None)
            env |= {} if value is None else {knob[4:]: str(value)}
        elif knob == knobs.LINEAR and knob not in flags:
            env.pop("VLLM_NVFP4_GEMM_BACKEND", None)
            env |= {} if value in (None, knobs.AUTO) else {"VLLM_NVFP4_GEMM_BACKEND": value.replace("_", "-")}
        else:
            for twin in _twins(knob):
                args = with_nested(args, twin, None)
            for name, spelled in _spell(knob, value, deployment.install).items():
                args = with_nested(args, name, spelled)
    fp8 = deployment.checkpoint.format.startswith("fp8")
    if settings.get(knobs.LINEAR) == "marlin" and fp8 and "b12x" not in flags[knobs.LINEAR].choices:
        # Until the release that brought b12x, Marlin refuses FP8 on a GPU that has it natively.
        env["VLLM_TEST_FORCE_FP8_MARLIN"] = "1"
    return deployment.launch.but(args=args, env=env)


def _twins(knob: str) -> tuple[str, ...]:
    """Other spellings of the knob, which vLLM refuses beside it."""
    if knob == knobs.GRAPH_SIZE:
        return knobs.GRAPH_SIZE_SPELLINGS
    return ("attention-config.backend",) if knob == knobs.ATTENTION else ()


def _spell(knob: str, value: Any, install: Install) -> dict[str, Any]:
    if knob == knobs.GRAPH_SIZE and knob not in install.flags:
        return {"compilation-config.max_prefill_cudagraph_capture_tokens": value}
    flag = install.flags.get(knob)
    is_default = value == knobs.AUTO and knob in (knobs.LINEAR, knobs.MOE, knobs.ATTENTION, knobs.KV_DTYPE)
    is_off = value is False and flag is not None and (knob == knobs.EAGER or not flag.negatable)
    return {knob: None if is_default or is_off else value}
