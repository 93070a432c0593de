"""What one entry of a workload file asks for: a request, a conversation, or a trace's lengths and time."""

import contextlib
import functools
import json
import re
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from autotune.measure.rows import LETTERS_A_TOKEN, Row, Turn
from autotune.measure.transcripts import is_transcript, transcript_row

REQUEST_FIELDS = frozenset(
    """add_generation_prompt add_special_tokens allowed_token_ids bad_words cache_salt chat_template
    chat_template_kwargs continue_final_message documents echo frequency_penalty ignore_eos include_reasoning
    include_stop_str_in_output logit_bias logprobs media_io_kwargs min_p min_tokens mm_processor_kwargs model n
    parallel_tool_calls presence_penalty priority prompt_logprobs reasoning_effort repetition_detection
    repetition_penalty response_format return_token_ids seed skip_special_tokens spaces_between_special_tokens stop
    stop_token_ids structured_outputs suffix temperature thinking_token_budget tool_choice tools top_k top_logprobs
    top_p truncate_prompt_tokens vllm_xargs""".split()  # noqa: SIM905
)
"""The request fields that are sent on. A log's other fields may hold keys, which must not reach the database."""
_NAMES = {
    "prompt": "prompt question instruction",
    "in": "in input",
    "out": "out output",
    "max_tokens": "maxtokens maxcompletiontokens maxnewtokens",
    "input": "inputlength inputlen inputtokens contexttokens requesttokens prompttokens promptlen numprefilltokens",
    "output": "outputlength outputlen outputtokens generatedtokens responsetokens completiontokens numdecodetokens",
    "time": "timestamp starttime arrivedat arrivaltime t",
    "seconds": "timestamps",
    "milliseconds": "timestampms",
    "microseconds": "timestampus",
    "nanoseconds": "timestampns",
    "hash_ids": "hashids",
    "block_size": "blocksize",
    "prefix_tokens": "prefixtokens",
    **{name: name for name in ("messages", "conversations", "turns", "body", "concurrency")},
    **{name: name.replace("_", "") for name in ("extra_body", *REQUEST_FIELDS)},
}
_MEANING = {spelling: name for name, spellings in _NAMES.items() for spelling in spellings.split()}
_OF_NO_CONSEQUENCE = re.compile(
    r"(\w+_)?id|stream(_options)?|method|url|category|reference|type|user|log type|total tokens|"
)
_IS_NUMBER = re.compile(r"temperature|top_[pk]|min_p|\w+_penalty|n|seed|min_tokens|priority|top_logprobs")
TIME_UNITS = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_TEXTS = ("prompt", "model", "suffix", "chat_template", "cache_salt")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}


@functools.lru_cache(maxsize=1024)
def meaning(name: str) -> str | None:
    return _MEANING.get(re.sub(r"[^a-z0-9]", "", name.lower()))


def is_column(name: str) -> bool:
    return meaning(name) in ("prompt", "messages", "turns", "input", "in")


class EntryReader:
    """A converter of entries to rows, which counts what it leaves out. A bad entry raises ValueError with the fix."""

    def __init__(self) -> None:
        self.unsent: Counter[str] = Counter()
        self.failed = 0
        """The number of a trace's requests that had no prompt or no answer."""
        self.concurrency: int | None = None
        self.time_unit: float | None = None
        """The seconds in a unit of the times, where the file says so."""
        self.like_mooncake = False

    def row(self, entry: Any) -> Row | None:
        if is_transcript(entry):
            return transcript_row(entry)
        fields = _with_plain_names(
            self._fields(
                {"prompt": entry}
                if isinstance(entry, str)
                else {"messages": entry}
                if isinstance(entry, list)
                else entry
            )
        )
        for wrapper in ("body", "extra_body"):
            if isinstance(fields.get(wrapper), dict):
                fields |= self._fields(fields.pop(wrapper))
        if fields.keys() == {"concurrency"}:
            self.concurrency = _count(fields["concurrency"], "concurrency")
            return None
        output = _count(fields["output"], "the answer's length", least=0) if "output" in fields else None
        if output == 0 or ("input" in fields and not _count(fields["input"], "the prompt's length", least=0)):
            self.failed += 1
            return None
        row = _conversation(fields["conversations"]) if "conversations" in fields else _request(fields, output)
        return row and row.but(at=self._time(fields))

    def _fields(self, entry: Any) -> dict[str, Any]:
        if not isinstance(entry, dict):
            raise ValueError('expected an object such as {"prompt": "..."}')
        fields: dict[str, Any] = {}
        for key, value in entry.items():
            if (name := meaning(key)) is None:
                self.unsent.update([] if _OF_NO_CONSEQUENCE.fullmatch(key.strip().lower()) else [key])
            elif value is not None and (name not in fields or key.lower() in (name, "max_completion_tokens")):
                fields[name] = value
                self.like_mooncake |= name == "input" and "length" in key.lower()
        return fields

    def _time(self, fields: dict[str, Any]) -> float | None:
        for name, unit in (*TIME_UNITS.items(), ("time", None)):
            if name in fields:
                number = _number(text := str(fields[name]).strip())
                self.time_unit = 1.0 if number is None else unit
                return _moment(text) if number is None else number
        return None


def _with_plain_names(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields with `input` and `output` resolved, which are texts in some logs and lengths in others."""
    asked, answered = fields.pop("in", None), fields.pop("out", None)
    if isinstance(asked, list) and asked and isinstance(asked[0], dict):
        fields.setdefault("messages", asked)
    elif asked is not None and "prompt" in fields and isinstance(asked, str) and not asked.strip().isdecimal():
        fields["prompt"] = f"{fields['prompt']}\n\n{asked}".strip()  # An instruction, and what it is about.
    elif asked is not None:
        fields.setdefault("input" if _number(str(asked)) is not None else "prompt", asked)
    if answered is not None:
        is_length = "prompt" not in fields or not isinstance(answered, str)
        is_length = is_length and _number(str(answered)) is not None
        fields.setdefault("output", answered if is_length else max(len(str(answered)) // LETTERS_A_TOKEN, 1))
    return fields


def _request(fields: dict[str, Any], output: int | None) -> Row | None:
    fields = {name: _from_cell(name, value) if isinstance(value, str) else value for name, value in fields.items()}
    cap = _count(fields["max_tokens"], "max_tokens") if "max_tokens" in fields else None
    body = {name: value for name, value in fields.items() if name in REQUEST_FIELDS}
    row = Row(max_tokens=output or cap, capped=output is None)
    prompt, messages, turns = fields.get("prompt"), fields.get("messages"), fields.get("turns")
    if is_transcript(messages) and not body.get("continue_final_message"):
        return transcript_row(list(messages or ()), body)
    if isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages):
        return row.but(body=body | {"messages": [m | {"role": str(m["role"]).lower()} for m in messages]})
    if isinstance(turns, list) and turns and all(isinstance(turn, str) for turn in turns):
        later = tuple(Turn(content=turn, max_tokens=row.max_tokens) for turn in turns[1:])
        return row.but(body=body | {"messages": [{"role": "user", "content": turns[0]}]}, later_turns=later)
    is_tokens = isinstance(prompt, list) and prompt and all(type(token) is int for token in prompt)
    if is_tokens or (isinstance(prompt, str) and prompt.strip()):
        return row.but(body=body | {"prompt": prompt})
    if "input" in fields:
        return _trace_row(fields, output or cap)
    if messages is not None or turns is not None:
        raise ValueError('"messages" must be a list of objects, each with a "role", and "turns" a list of texts')
    raise ValueError('this row needs a "prompt" that is not empty, "messages", "turns" or "input_length"')


def _trace_row(fields: dict[str, Any], output: int | None) -> Row:
    row = Row(prompt_tokens=_count(fields["input"], "the prompt's length"), max_tokens=output)
    if shared := _count(fields.get("prefix_tokens", 0), "prefix_tokens", least=0):
        return row.but(blocks=(0,), block_tokens=shared)
    blocks = fields.get("hash_ids", [])
    if not (isinstance(blocks, list) and all(type(block) is int for block in blocks)):
        raise ValueError('"hash_ids" must be a list of whole numbers')
    return row.but(blocks=tuple(blocks), block_tokens=_count(fields.get("block_size", 0), "block_size", least=0))


def _conversation(turns: Any) -> Row | None:
    """The row for a ShareGPT conversation. Each recorded answer gives the length of the one to generate."""
    if not (isinstance(turns, list) and all(isinstance(t, dict) and {"from", "value"} <= t.keys() for t in turns)):
        raise ValueError('"conversations" must be a list of objects with "from" and "value"')
    system: list[dict[str, str]] = []
    asked: list[Turn] = []
    for turn in turns:
        speaker, text = str(turn["from"]).lower(), str(turn["value"])
        if (role := _ROLES.get(speaker, speaker)) == "user":
            asked.append(Turn(content=text))
        elif role == "system" and not asked:
            system.append({"role": role, "content": text})
        elif asked and asked[-1].max_tokens is None:
            asked[-1] = asked[-1].but(max_tokens=max(len(text) // LETTERS_A_TOKEN, 1))
    if not asked:
        return None  # The public ShareGPT files have some conversations in which no one asks anything.
    messages = [*system, {"role": "user", "content": asked[0].content}]
    return Row(body={"messages": messages}, max_tokens=asked[0].max_tokens, later_turns=tuple(asked[1:]))


def _from_cell(name: str, text: str) -> Any:
    """Parse a field that came as text, as numbers and lists do in a table and in some logs."""
    if _IS_NUMBER.fullmatch(name):
        number = _number(text)
        if number is None:
            raise ValueError(f"{name} is {text!r}; give a plain number")
        return int(number) if number.is_integer() else number
    if name not in _TEXTS and text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text) if name not in _TEXTS and text.lstrip().startswith(("[", "{")) else text
    return text


def _number(text: str) -> float | None:
    """Parse a number, which may have a decimal comma. None for other text, or if the comma could group thousands."""
    text = text.strip().lower()
    plain = re.fullmatch(r"-?\d+([.,]\d+)?(e[-+]?\d\d?)?", text) and not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text)
    return float(text.replace(",", ".")) if plain and len(text) < 100 else None


def _count(value: Any, name: str, least: int = 1) -> int:
    """Parse a whole number. A spreadsheet may group the digits, and pandas writes a column with gaps as decimals."""
    text = str(value).strip()
    if re.fullmatch(r"[1-9]\d{0,2}([,.'\s]\d{3})+", text) and isinstance(value, str):
        text = "" if text.endswith(".000") else re.sub(r"\D", "", text)
    if (number := _number(text)) is None or not number.is_integer() or not least <= number < 1e9:
        raise ValueError(f"{name} is {value!r}; give a whole number of at least {least}, in plain digits")
    return int(number)


def _moment(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"the time {text!r} is neither a plain number nor of the form 2026-03-02 09:00:01.25. A spreadsheet "
            "may have reformatted the column; use the original file"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
