"""Keys and tokens: kept out of everything that is stored or shown.

Each becomes an environment variable. Where it stood in a flag or a command, `${NAME}` stands in its place.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from autotune.errors import InputError
from autotune.launch.launch import Launch
from autotune.launch.secret_signs import HIDDEN, hide_by_form, is_harmless, is_secret

SECRET_FLAGS = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}
PLACEHOLDER = re.compile(r"\$\{(\w+)\}")
# vLLM takes any unique prefix of a flag.
_SECRET_FLAG = re.compile(r"api-k(?:ey?)?|hf-t(?:o|ok|oke|oken)?")
_FLAG_WITH_KEYS = re.compile(rf"(--(?:{_SECRET_FLAG.pattern.replace('-', '[-_]')})\b)((?: +(?![-\\$])[^\s,]+)+)")
_SHORTEST_HIDDEN = 6
"""The length of the shortest value to redact. Hiding a shorter one everywhere would shred the numbers in a log."""


def secret_variable(flag: str) -> str | None:
    """The variable that can stand in for this flag, if the flag holds a key."""
    return (
        next(v for full, v in SECRET_FLAGS.items() if full.startswith(flag)) if _SECRET_FLAG.fullmatch(flag) else None
    )


def withhold_secrets(launch: Launch) -> tuple[Launch, dict[str, str]]:
    """The launch without its secrets, and those as environment variables."""
    if hide_by_form(launch.model) != launch.model:
        raise InputError("The model's address holds a password or token. Give it in a variable, which is not stored.")
    secrets = {name: value for name, value in launch.env.items() if not is_harmless(name, value)}
    env, args = {name: value for name, value in launch.env.items() if name not in secrets}, {}
    for flag, value in launch.args.items():
        if (variable := secret_variable(flag)) and not isinstance(value, bool):
            secrets[variable] = str(value[0] if isinstance(value, list) else value)
        else:
            args[flag] = _withheld((flag,), value, secrets)
    command = _withheld_words("command", launch.command, secrets)
    if container := launch.container:
        options = tuple(_withheld_words("option", option, secrets) for option in container.options)
        container = container.but(options=options, prelude=_without_secrets(container.prelude, secrets))
    withheld = tuple(sorted({*launch.withheld, *secrets}))
    return launch.but(args=args, env=env, command=command, container=container, withheld=withheld), secrets


def with_secrets(words: Iterable[str], secrets: Mapping[str, str]) -> list[str]:
    """The words of a command, with each placeholder filled in."""
    words = list(words)
    check_secrets((name for word in words for name in PLACEHOLDER.findall(word) if name[:7] == "SECRET_"), secrets)

    def filled(word: str) -> str:
        escape = (lambda text: json.dumps(text)[1:-1]) if word.startswith("{") else str
        return PLACEHOLDER.sub(lambda match: escape(secrets.get(match[1], match[0])), word)

    return [filled(word) if "${SECRET_" in word else word for word in words]


def check_secrets(needed: Iterable[str], secrets: Mapping[str, str]) -> None:
    if missing := sorted(set(needed) - secrets.keys()):
        raise InputError(
            f"The launch needs {', '.join(missing)}. What may be a secret is stored nowhere, so set each of these in "
            "the environment, or give the `autotune run` command that has them."
        )


def redact(text: str, secrets: Mapping[str, str]) -> str:
    """Hide the values of these secrets, and whatever has the form of a secret."""
    hidden = (value for value in secrets.values() if len(value) >= _SHORTEST_HIDDEN)
    for value in sorted(hidden, key=len, reverse=True):
        for spelled in (value, json.dumps(value)[1:-1], repr(value)[1:-1]):
            text = text.replace(spelled, HIDDEN)
    return _FLAG_WITH_KEYS.sub(rf"\1 {HIDDEN}", hide_by_form(text))


def redact_source(text: str, launch: Launch) -> str:
    """Redact the text of the file that this launch was read from, which may hold further keys and other servers."""
    keys = [value for flag, value in launch.args.items() if secret_variable(flag) and not isinstance(value, bool)]
    values = [str(key) for listed in keys for key in (listed if isinstance(listed, list) else [listed])]
    values += withhold_secrets(launch)[1].values()
    assignments = re.findall(r"""([\w-]+)["']?(?=(?:=|: +|\s+value: +|\s*,\s*|\s*\n\s*- +)["']?([^\s"']+))""", text)
    values += [value for name, value in assignments if len(value) >= _SHORTEST_HIDDEN and is_secret(name, value)]
    variables = ((name, value) for name, value in assignments if name.isupper() and "$" not in value)
    values += [value for name, value in variables if "://" in value and not is_harmless(name, value)]
    for value in sorted(filter(None, values), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", HIDDEN, text)
    return redact(text, {})


def _withheld(path: tuple[str, ...], value: Any, secrets: dict[str, str], name: str = "") -> Any:
    """The value of a flag, or of a key inside one, with placeholders. Adds what they stand for to `secrets`."""
    name = name or path[-1]
    if isinstance(value, dict):
        return {key: _withheld((*path, str(key)), item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_withheld((*path, str(index)), item, secrets, name) for index, item in enumerate(value)]
    numeric = type(value) is int and re.search("(?i)passw|secret", name)
    if not (numeric or isinstance(value, str)) or PLACEHOLDER.fullmatch(str(value)) or not is_secret(name, str(value)):
        return value
    return _placeholder(path, value, secrets)


def _placeholder(path: tuple[str, ...], value: Any, secrets: dict[str, str]) -> str:
    variable = re.sub(r"[^A-Z0-9]+", "_", "_".join(["SECRET", *path]).upper())
    while secrets.setdefault(variable, str(value)) != str(value):
        variable += "_"
    return f"${{{variable}}}"


def _withheld_words(place: str, words: tuple[str, ...], secrets: dict[str, str]) -> tuple[str, ...]:
    """The words with placeholders for secrets. A value's name is its own `NAME=`, or else the option before it."""
    kept = []
    for before, word in zip(("", *words), words, strict=False):
        if named := re.fullmatch(r"([\w-]+)=(.*)", word, re.DOTALL):
            is_variable = not (named[1].startswith("-") or place == "option" or PLACEHOLDER.fullmatch(named[2]))
            unsafe = is_variable and not is_harmless(named[1], named[2])
            value = (
                _placeholder((named[1],), named[2], secrets) if unsafe else _withheld((named[1],), named[2], secrets)
            )
            kept.append(f"{named[1]}={value}")
        else:
            name = before if before.startswith("--") and "=" not in before and not word.startswith("-") else place
            kept.append(_withheld((name,), word, secrets))
    return tuple(kept)


def _without_secrets(steps: str, secrets: dict[str, str]) -> str:
    """An entry point's steps, which are stored, with each secret that they set taken from the environment instead."""
    for name in secrets:
        steps = re.sub(rf"""\b{re.escape(name)}=(?:'[^']*'|"[^"]*"|[^\s;&|])+""", f'{name}="${name}"', steps)
    options = re.findall(r"""(--[\w-]+) +["']?([^\s"'$-][^\s"']*)""", steps)
    if redact(steps, secrets) != steps or any(is_secret(*option) for option in options):
        raise InputError(
            "The container's steps before vLLM spell out a key or token, which the study would have to store. "
            "Put it in the container's environment, and use it there as a variable."
        )
    return steps
