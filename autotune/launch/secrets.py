"""Keys and tokens: kept out of everything that is stored or shown."""

import re
from collections.abc import Mapping

from autotune.errors import InputError
from autotune.launch.launch import Launch

SECRET_FLAGS = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}
HIDDEN = "<secret>"

_SECRET_NAME = re.compile(r"(?i)(.*_)?(TOKEN|API_?KEY|KEY|KEY_ID|SECRET|PASSWORD|PASSWD|CREDENTIALS?)")
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]+:[^/\s@]+@")
_HUB_TOKEN = r"\bhf_\w{30,}"
_QUOTED_SECRET = re.compile(
    rf"""((?:api[_-]key|hf[_-]token)['"]?(?:: |=| ))(\[[^\]]*\]|'[^']*'|"[^"]*"|[^\s,]+)|{_HUB_TOKEN}"""
)


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(name) or _PASSWORD_IN_URL.search(value))


def withhold_secrets(launch: Launch) -> tuple[Launch, dict[str, str]]:
    """The launch without its secrets, and those as environment variables."""
    secrets = {name: value for name, value in launch.env.items() if is_secret(name, value)}
    args = dict(launch.args)
    for flag, variable in SECRET_FLAGS.items():
        if not isinstance(args.get(flag, True), bool):
            value = args.pop(flag)
            secrets[variable] = str(value[0] if isinstance(value, list) else value)
    env = {name: value for name, value in launch.env.items() if name not in secrets}
    container = launch.container and launch.container.but(prelude=_without_secrets(launch.container.prelude, secrets))
    withheld = tuple(sorted({*launch.withheld, *secrets}))
    return launch.but(args=args, env=env, container=container, withheld=withheld), secrets


def redact(text: str, env: Mapping[str, str]) -> str:
    """Hide the values of secret variables, and whatever vLLM prints as a key."""
    for name, value in env.items():
        # Hiding a very short value would shred the numbers in a log.
        if len(value) >= 6 and is_secret(name, value):
            text = text.replace(value, HIDDEN)
    return _QUOTED_SECRET.sub(lambda match: (match[1] or "") + HIDDEN, text)


def redact_source(text: str) -> str:
    """The same for a launch file, where a secret's name stands beside it."""
    assignments = re.findall(r"""(\w+)["']?(?:=|: +|\s+value: +|\s*,\s*|\s*\n\s*- +)["']?([^\s"']+)""", text)
    for name, value in assignments:
        text = redact(text, {name: value}) if is_secret(name, value) else text
    return redact(text, {})


def _without_secrets(steps: str, secrets: dict[str, str]) -> str:
    """An entry point's steps are stored, so each secret that they set is taken from the environment instead."""
    for name in secrets:
        steps = re.sub(rf"""\b{re.escape(name)}=(?:'[^']*'|"[^"]*"|[^\s;&|])+""", f'{name}="${name}"', steps)
    if (
        re.search(_HUB_TOKEN, steps)
        or _PASSWORD_IN_URL.search(steps)
        or any(len(v) >= 6 and v in steps for v in secrets.values())
    ):
        raise InputError(
            "The container's steps before vLLM spell out a key or token, which the study would have to store. "
            "Put it in the container's environment, and use it there as a variable."
        )
    return steps
