"""Keys and tokens: kept out of everything that is stored or shown."""

import re
from collections.abc import Mapping

from autotune.launch.launch import Launch

SECRET_FLAGS = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}
HIDDEN = "<secret>"

_SECRET_NAME = re.compile(r"(?i)(.*_)?(TOKEN|API_?KEY|KEY|KEY_ID|SECRET|PASSWORD|PASSWD|CREDENTIALS?)")
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]+:[^/\s@]+@")
_QUOTED_SECRET = re.compile(
    r"""((?:api[_-]key|hf[_-]token)['"]?(?:: |=| ))(\[[^\]]*\]|'[^']*'|"[^"]*"|[^\s,]+)|\bhf_\w{30,}"""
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
    return launch.but(args=args, env=env, withheld=tuple(sorted({*launch.withheld, *secrets}))), secrets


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
