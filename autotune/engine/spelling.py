"""Spelling a launch and its settings for the installed version, by the flags that it has."""

from collections.abc import Collection
from typing import Any

from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.engine.install import Install
from autotune.engine.knobs import Settings
from autotune.engine.removed import REMOVED_FLAGS, advice_on_flag, dead_variables
from autotune.errors import InputError
from autotune.files import suggestion
from autotune.launch.flags import with_nested
from autotune.launch.launch import Launch
from autotune.launch.paths import with_mounts


def full_flag_name(name: str, install: Install) -> str | None:
    """The full name for a flag, its alias or a unique prefix, or None. A later vLLM may not take the short forms."""
    head, dot, keys = name.partition(".")
    matches = [head] if head in install.flags else [flag for flag in install.flags if flag.startswith(head)]
    if len(matches) != 1:
        return None
    return (install.flags[matches[0]].alias_of or matches[0]) + dot + keys


def is_inverse(typed: str, name: str) -> bool:
    """Whether the typed flag means the opposite of its full name, as `--enable-x` does of `--disable-x`."""
    return {typed.partition("-")[0], name.partition("-")[0]} == {"enable", "disable"}


def check_value(name: str, value: Any) -> Any:
    """The value of a flag that the tuner computes with, as a number."""
    try:
        return None if value is None else knobs.spec_of(name).check(value)
    except ValueError as error:
        raise InputError(f"--{name} {value}: {error}.") from None


def adapt_launch(launch: Launch, install: Install, accepted: Collection[str] = ()) -> tuple[Launch, list[str]]:
    """The launch in the install's full flag names, less the flags that it no longer has, with notices.

    A flag that looks like a typing error is refused, unless another vLLM has `accepted` it.
    """
    args, notices = {}, dead_variables(launch, install.minor)
    for typed, value in launch.args.items():
        name = full_flag_name(typed, install)
        if name is None:
            close = suggestion(f"--{typed}", (f"--{flag}" for flag in install.flags))
            if close and typed not in REMOVED_FLAGS and typed not in accepted:
                raise InputError(f"vLLM {install.version} has no flag --{typed}.{close}")
            fix = advice_on_flag(typed)
            notices.append(f"Dropped --{typed}, which vLLM {install.version} does not have: {fix}.")
            continue
        flag = install.flags[name]
        if flag.switch and not isinstance(value, bool):
            raise InputError(f"--{typed} {value}: this flag takes no value. To switch it off, use --no-{name}.")
        if is_inverse(typed, name):
            value = not value
        if value is not False or flag.negatable:
            args[name] = check_value(name, value)
    return launch.but(args=args), notices


def can_spell(knob: str, value: Any, deployment: Deployment) -> str:
    """Why the install cannot be given this value; empty if it can."""
    install = deployment.install
    for name, spelled in _spell(knob, value, deployment).items():
        if name.startswith("env.") or spelled is None:
            continue
        if (flag := install.flags.get(name.partition(".")[0])) is None:
            return f"vLLM {install.version} has no such flag"
        if flag.choices and not {str(spelled), str(spelled).lower().replace("-", "_")} & set(flag.choices):
            return f"vLLM {install.version} has no such value"
    return ""


def launch_with(deployment: Deployment, settings: Settings) -> Launch:
    """The user's launch with these settings: what is booted, and what is exported."""
    args, env = deployment.launch.args, dict(deployment.launch.env)
    for knob, value in settings.items():
        removed = dict.fromkeys(knobs.spec_of(knob).other_spellings)
        for name, spelled in (removed | _spell(knob, value, deployment)).items():
            if name.startswith("env."):
                env.pop(name[4:], None)
                env |= {} if spelled is None else {name[4:]: str(spelled)}
            else:
                args = with_nested(args, name, None if _is_omitted(name, spelled, deployment.install) else spelled)
    launch = deployment.launch.but(args=args, env=env)
    return with_mounts(launch, Launch(args=settings)) if launch.container else launch


def _spell(knob: str, value: Any, deployment: Deployment) -> Settings:
    spell = knobs.spec_of(knob).spell
    return spell(value, deployment) if spell else {knob: value}


def _is_omitted(name: str, value: Any, install: Install) -> bool:
    spec, flag = knobs.spec_of(name), install.flags.get(name)
    return (spec.omits_default and value == spec.default) or (value is False and bool(flag and not flag.negatable))
