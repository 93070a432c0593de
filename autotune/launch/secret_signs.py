"""What marks a value as a secret, and what shows a variable's value to be harmless."""

import functools
import itertools
import os
import re

from autotune.launch.variables import bears_on_vllm

HIDDEN = "<secret>"

# Each is matched against one part of a name, as in PGPASSWORD, REDIS_PASS or apiKey.
_ALWAYS = re.compile(r".*(passw(or)?d|passphrase|secret|credential|apikey).*|pass|pwd?|creds|authorization|cookie")
_USUALLY = re.compile(r".*token|(access|private|license|master|account)?keys?|auth|bearer|pat|sas|sig(nature)?|dsn")
_PLACES = ("path", "file", "dir")
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "null")
_DIGESTS = re.compile(r"(?i)revision|commit|sha|hash|digest|version|model|tokenizer|devices")

# With or without a scheme. An image's `name:tag@sha256:...` has the same form.
_URL_PASSWORD = re.compile(
    r"((?:://|(?<![\w.%/:-]))[\w.%-]{0,64}:)(?!//)[^\s\"']{1,256}(?=@(?!sha256:)[\w\[])|(://)[\w.~%-]{16,256}(?=@)"
)
_URL_PATH = re.compile(r"(://[\w.:-]{1,256}/)([^\s\"']+)")
_AUTHORIZATION = re.compile(r"\b((?:Bearer|Basic|bearer)(?: |%20))(?!\$)(?![a-z]+\b(?![=-]))[\w.~+/=-]{6,}")
_KNOWN_TOKEN = re.compile(r"\b(?:hf_\w{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|glpat-[\w-]{20,}|A[KS]IA[A-Z0-9]{16})")
_NAME = re.compile(r"""(?<![\w-])([\w-]{2,64})\\?["']?(?:: *|=)""")
# A variable stands for a value that is kept elsewhere, and the names in a mapping speak for themselves.
_VALUE = re.compile(r"""(?![\\"']{0,4}[${])(\[[^\]\n]{0,999}\]|'[^'\n]*'|\\?"[^"\n]*"|[^\s,;&"'}]+)""")
_NUMBERS = re.compile(r"[-+]?\d{1,12}(\.\d{1,9})?[A-Za-z]{0,3}([ ,;|-]+\d{1,5}(\.\d)?[a-z]?){0,64}")
_WORD = re.compile(r"([A-Z]?[a-z]{1,15}|[A-Z]{1,15})?(\d{1,4}([A-Za-z]\d{0,4}[A-Za-z]?)?)?")
_MOST_WORDS = 7
_PATH = re.compile(r"(~|\.{1,2})?/(?!/)[\w .,+/~-]*|\.{0,2}")
_ADDRESS = re.compile(r"(\w+://)?(\[[\da-f:]+\]|[\w.-]+)(:\d{1,5})?(/(v\d|traces|metrics)?)*")
_UUID = re.compile(r"(?<!GPU-)(?<!MIG-)\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")


@functools.lru_cache(4096)
def is_secret(name: str, value: str | None = None) -> bool:
    """Whether the value is a secret. Without a value, the name alone decides."""
    if _named_as_secret(name, value):
        return True
    if not value:
        return False
    return hide_by_form(value) != value or (_looks_random(value) and not _DIGESTS.search(name))


def is_harmless(name: str, value: str) -> bool:
    """Whether a variable's value may be stored. No list of secrets' forms is complete, so this lists safe ones."""
    if is_secret(name, value):
        return False
    if bears_on_vllm(name) and not re.search("@|://", value) and not value.startswith("/"):
        return True
    words = re.split(r"[ ,._/-]+", value)
    return bool(
        _NUMBERS.fullmatch(value)
        or (len(words) <= _MOST_WORDS and all(map(_WORD.fullmatch, words)))
        or all(map(_is_path, value.split(":")))
        or (bears_on_vllm(name) and _ADDRESS.fullmatch(value))
        or (_DIGESTS.search(name) and re.fullmatch("[0-9a-f]{7,64}", value))
    )


def _is_path(text: str) -> bool:
    """Whether the text is a path. A random-looking one must exist, since a key in base64 may begin with a slash too."""
    return os.path.lexists(text) if text[:1] == "/" and _holds_token(text) else bool(_PATH.fullmatch(text))


def _holds_token(path: str) -> bool:
    """Whether a part of the path is random, other than as a commit's hash is."""
    return any(_looks_random(part) and not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", part) for part in path.split("/"))


def hide_by_form(text: str) -> str:
    """The text without secrets in URLs, authorization headers, known tokens, and values after a secret's name."""
    text = _URL_PASSWORD.sub(lambda match: (match[1] or match[2]) + HIDDEN, text) if "@" in text else text
    text = _URL_PATH.sub(lambda match: match[1] + HIDDEN if _holds_token(match[2]) else match[0], text)
    text = _KNOWN_TOKEN.sub(HIDDEN, _AUTHORIZATION.sub(rf"\1{HIDDEN}", text))
    kept, position, seen = [], 0, 0
    for name in _NAME.finditer(text):
        if name.end() > seen and _sign_in(name[1]) and (value := _VALUE.match(text, name.end())):
            seen = value.end()
            if _named_as_secret(name[1], value[0].strip("\\\"'")):
                kept += [text[position : name.end()], HIDDEN]
                position = seen
    return "".join(kept) + text[position:]


def _named_as_secret(name: str, value: str | None) -> bool:
    sign = _sign_in(name)
    if not sign or value is None:
        return bool(sign)
    if value.strip().lower() in _SWITCHES:
        return False
    if sign == "headers":
        return "=" in value or ":" in value
    # Models have tokens too, and vLLM counts them.
    models_token = re.fullmatch(r"\[?<.*>\]?", value) or (sign == "part" and re.fullmatch(r"[\d.]{1,7}", value))
    return sign == "always" or not models_token


@functools.lru_cache(4096)
def _sign_in(name: str) -> str:
    parts = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if (
        not parts
        or parts[-1] in _PLACES
        or name in ("PWD", "OLDPWD")
        or re.search(r"(?i)\b(per.token|token.ids?)", name)
    ):
        return ""
    if any(map(_ALWAYS.fullmatch, parts)):
        return "always"
    if any(map(_USUALLY.fullmatch, parts)):
        return "last" if _USUALLY.fullmatch(parts[-1]) else "part"
    return "headers" if parts[-1] in ("header", "headers") else ""


def _looks_random(value: str) -> bool:
    """Whether the value holds a UUID, or 20 or more characters that mix digits and cases more than words do."""
    if re.match(r"[~.]?/[\w.-]+/|\w+://", value):
        return False  # Paths and addresses hold hashes, such as a snapshot's.
    for run in re.findall(r"[A-Za-z0-9+]{20,}", value):
        changes = sum(1 for _ in itertools.groupby(run, lambda letter: (letter.isdigit(), letter.isupper())))
        if changes >= len(run) * (0.3 if sum(map(str.isdigit, run)) > 1 else 0.45):
            return True
    return bool(_UUID.search(value))
