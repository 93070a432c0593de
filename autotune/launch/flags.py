"""The grammar of vLLM's command line: words to flags and back."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.errors import InputError
from autotune.launch.launch import Args

SHORT_FLAGS = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dpl": "data-parallel-size-local",
    "ep": "enable-expert-parallel",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "q": "quantization",
    "cc": "compilation-config",
    "ac": "attention-config",
    "sc": "speculative-config",
    "asc": "api-server-count",
    "O": "optimization-level",
}
# Names and hashes stay text even where they look like numbers.
_TEXT_FLAG = re.compile(r"model|tokenizer|.*(name|revision|key|token|template|path|dir)")
# Only in these is 1.10 surely the same as 1.1.
_QUANTITY_FLAG = re.compile(r"(utilization|gb|ratio|fraction|factor|rate|threshold|seconds|timeout|size|space)$")
_LIST_FLAG = re.compile(r"served-model-name|api-key|.*(sizes|modules|patterns|processors|layers|domains)")
_SWITCH = re.compile(r"(enable|disable|enforce|trust|skip|async|calculate)-(?!.*endpoints).*|.*-only")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})?(\.\d+)?")


@dataclass
class Mention:
    """One appearance of a flag, and where it stands among the words."""

    name: str
    start: int
    stop: int
    negated: bool = False
    values: list[str] = field(default_factory=list)


def flag_name(word: str) -> str:
    """The long name for any spelling: `-tp`, `--tensor_parallel_size`, `-cc.mode`."""
    head, dot, keys = word.lstrip("-").partition(".")
    return SHORT_FLAGS.get(head, head.replace("_", "-")) + dot + keys


def typed_value(name: str, text: str) -> Any:
    if text.lstrip().startswith("{") and not _TEXT_FLAG.fullmatch(name):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise InputError(f"--{name} {text} is not valid JSON. Put it in single quotes.") from None
    if _NUMBER.fullmatch(text) and text.strip("-") and not _TEXT_FLAG.fullmatch(name):
        number = float(text) if "." in text else int(text)
        return number if str(number) == text or _QUANTITY_FLAG.search(name) else text
    return text


def variable_text(value: Any) -> str:
    """A value from YAML or JSON as an environment variable. vLLM reads its switches as 1 and 0."""
    if isinstance(value, dict | list):
        return json.dumps(value, separators=(",", ":"), default=str)
    return str(int(value) if isinstance(value, bool) else value).strip()


def find_mentions(words: Sequence[str]) -> tuple[list[str], list[Mention]]:
    """The positional words and the flags."""
    positional: list[str] = []
    mentions: list[Mention] = []
    for index, word in enumerate(words):
        if re.match(r"--?[A-Za-z]", word) and not re.search(r"\s", word.partition("=")[0]):
            spelled, equals, value = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
            name = flag_name(spelled)
            values = [value] if equals else []
            mentions.append(Mention(name.removeprefix("no-"), index, index + 1, name[:3] == "no-", values))
        elif mentions:
            mentions[-1].values.append(word)
            mentions[-1].stop = index + 1
        else:
            positional.append(word)
    if not positional and all(mention.name != "model" for mention in mentions):
        positional = _take_trailing_model(mentions)
    return positional, mentions


def parse_flags(words: Sequence[str]) -> tuple[str, Args]:
    """The model (empty if none is named) and the flags in the words after `vllm serve`."""
    for word in words:
        if re.search("\xa0--|^[\xa0\u2013\u2014]|^--[\\w-]+\xa0", word):
            raise InputError(f"{word!r} holds a no-break space or a long dash, as web pages put in. Retype it.")
    positional, mentions = find_mentions(words)
    if len(positional) > 1:
        raise InputError(f"Expected one model before the flags, but found: {' '.join(positional)}.")
    args: Args = {}
    dotted: Args = {}
    for mention in mentions:
        if "." in mention.name:
            _set_dotted(dotted, mention)
        else:
            values = [typed_value(mention.name, text) for text in mention.values]
            args[mention.name] = values[0] if len(values) == 1 else values or not mention.negated
    # As in vLLM, dotted keys replace a whole JSON value of their flag, wherever it stood.
    args.update(dotted)
    model = args.pop("model", "")
    if not isinstance(model, str):
        raise InputError(f"--model takes one name or folder, not {model!r}.")
    return (positional[0] if positional else model), args


def render_flag(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    texts = [
        json.dumps(item, separators=(",", ":"), ensure_ascii=False) if isinstance(item, dict | list) else str(item)
        for item in (value if isinstance(value, list) else [value])
    ]
    if len(texts) == 1 and isinstance(value, str) and value.startswith("-"):
        return [f"--{name}={value}"]
    return [f"--{name}", *texts]


def render_flags(args: Args) -> list[str]:
    return [word for name, value in args.items() for word in render_flag(name, value)]


def get_nested(args: Args, name: str) -> Any:
    value: Any = args
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def with_nested(args: Args, name: str, value: Any) -> Args:
    """A copy with the flag or dotted key set. None removes it, and a JSON flag that is left empty."""
    key, _, rest = name.partition(".")
    if rest:
        inner = args.get(key)
        value = with_nested(inner if isinstance(inner, dict) else {}, rest, value) or None
    return {other: item for other, item in {**args, key: value}.items() if other != key or value is not None}


def _set_dotted(dotted: Args, mention: Mention) -> None:
    if len(mention.values) != 1:
        raise InputError(f"--{mention.name} takes exactly one value.")
    name, text = mention.name.removesuffix("+"), mention.values[0]
    value: Any
    if mention.name.endswith("+"):
        earlier = get_nested(dotted, name)
        value = [*(earlier if isinstance(earlier, list) else []), *text.split(",")]
    else:
        try:
            json.dumps(value := json.loads(text), allow_nan=False)
        except (ValueError, RecursionError):
            value = text
    dotted.update(with_nested(dotted, name, value))


def _take_trailing_model(mentions: list[Mention]) -> list[str]:
    """Take out a model that follows the flags, where it looks like one value too many for the flag before it."""
    for mention in mentions:
        wanted = 0 if mention.negated or _SWITCH.fullmatch(mention.name) else 1
        if len(mention.values) == wanted + 1 and not _LIST_FLAG.fullmatch(mention.name):
            mention.stop -= 1
            return [mention.values.pop()]
    return []
