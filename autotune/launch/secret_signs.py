"""What marks a value as a secret: its name, or its own form."""

import functools
import itertools
import re

HIDDEN = "<secret>"

# Each is matched against one part of a name, as in PGPASSWORD, REDIS_PASS or apiKey.
_ALWAYS = re.compile(r".*(passw(or)?d|passphrase|secret|credential|apikey).*|pass|pwd?|creds|authorization|cookie")
_USUALLY = re.compile(r".*token|(access|private|license|master|account)?keys?|auth|bearer|pat|sas|sig(nature)?|dsn")
_PLACES = ("path", "file", "dir")
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "null")
_DIGESTS = re.compile(r"(?i)revision|commit|sha|hash|digest|version|model|tokenizer|devices")

_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^\s/]+(?=@)|(://)[\w.~%-]{16,}(?=@)")
_AUTHORIZATION = re.compile(r"\b((?:Bearer|Basic|bearer)(?: |%20))(?!\$)(?![a-z]+\b(?![=-]))[\w.~+/=-]{6,}")
_KNOWN_TOKEN = re.compile(r"\b(?:hf_\w{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|glpat-[\w-]{20,}|A[KS]IA[A-Z0-9]{16})")
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])([\w-]{2,64})(\\?["']?(?:: *|=))(?=(\[[^\]\n]{0,999}\]|'[^'\n]*'|\\?"[^"\n]*"|[^\s,;&"'}]+))"""
)
_UUID = re.compile(r"(?<!GPU-)(?<!MIG-)\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")


@functools.lru_cache(4096)
def is_secret(name: str, value: str | None = None) -> bool:
    """It tells whether the value is a secret. Without a value, the name alone decides."""
    if _named_as_secret(name, value):
        return True
    if not value:
        return False
    return hide_by_form(value) != value or (_looks_random(value) and not _DIGESTS.search(name))


def hide_by_form(text: str) -> str:
    """The text without passwords in URLs, authorization headers, known tokens, and values after a secret's name."""
    text = _URL_PASSWORD.sub(lambda match: (match[1] or match[2]) + HIDDEN, text)
    text = _KNOWN_TOKEN.sub(HIDDEN, _AUTHORIZATION.sub(rf"\1{HIDDEN}", text))
    kept, position = [], 0
    for match in _NAMED_VALUE.finditer(text):
        value = match[3].strip("\\\"'")
        # A variable stands for a value that is kept elsewhere.
        if match.end() > position and not value.startswith(("$", "{")) and _named_as_secret(match[1], value):
            kept += [text[position : match.end()], HIDDEN]
            position = match.end(3)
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
    """Twenty letters and digits in a row that change between those kinds more often than words do."""
    if re.match(r"[~.]?/[\w.-]+/|\w+://", value):
        return False  # Paths and addresses hold hashes, such as a snapshot's.
    for run in re.findall(r"[A-Za-z0-9+]{20,}", value):
        changes = sum(1 for _ in itertools.groupby(run, lambda letter: (letter.isdigit(), letter.isupper())))
        if changes >= len(run) * (0.3 if sum(map(str.isdigit, run)) > 1 else 0.45):
            return True
    return bool(_UUID.search(value))
