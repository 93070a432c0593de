"""The user's own requests: JSON Lines of prompts, chat messages or batch entries, or ShareGPT JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files import check_characters, read_text
from autotune.record import Record

FILE_LIMIT = 256 * 2**20
MOST_ROWS = 2000
"""A measurement lasts seconds, so a study keeps a sample of so many rows."""

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_PASSED_ON = ("tools", "tool_choice", "response_format", "temperature", "top_p")
_BETWEEN_ROWS = re.compile(r"[\s,]*")


class Row(Record):
    body: dict[str, Any]
    """`prompt` or `messages`, and the fields that change what the server does with them."""
    max_tokens: int | None = None


def read_requests(path: Path) -> list[Row]:
    rows: list[Row] = []
    for line, entry in _entries(read_text(path, FILE_LIMIT), path):
        try:
            row = _row(entry)
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}.") from None
        if row:
            check_characters(row.body, f"{path}, line {line}: this row")
            rows.append(row)
    if not rows:
        raise InputError(f'{path} holds no requests. Each line should look like {{"prompt": "..."}}.')
    return rows


def sample_rows(rows: Sequence[Row], count: int) -> tuple[Row, ...]:
    """It picks so many rows, spread evenly from the lightest to the heaviest, in the file's order."""
    if count >= len(rows):
        return tuple(rows)
    # A token has about four letters, and costs about four times as much to write as to read.
    by_work = sorted(range(len(rows)), key=lambda at: len(str(rows[at].body)) + 16 * (rows[at].max_tokens or 0))
    return tuple(rows[at] for at in sorted(by_work[int((step + 0.5) * len(rows) / count)] for step in range(count)))


def _entries(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value with the line it starts on, whether the values stand in an array or one after another."""
    text = text.rstrip()
    in_array = text.lstrip().startswith("[") and text.endswith("]")
    position, end = (text.index("[") + 1, len(text) - 1) if in_array else (0, len(text))
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (gap := _BETWEEN_ROWS.match(text, position)) and (position := gap.end()) < end:
        line, counted = line + text.count("\n", counted, position), position
        try:
            entry, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "it is nested too deeply")
            raise InputError(f"{path}, line {line}: this row is not valid JSON ({problem}).") from None
        yield line, entry


def _row(entry: Any) -> Row | None:
    if isinstance(entry, str):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise ValueError('expected an object such as {"prompt": "..."}')
    fields = {key.strip().lower(): value for key, value in entry.items()}
    if isinstance(fields.get("body"), dict):
        return _row(fields["body"])
    if "conversations" in fields:
        return _sharegpt_row(fields["conversations"])
    max_tokens = fields.get("max_completion_tokens", fields.get("max_tokens"))
    if isinstance(max_tokens, float) and max_tokens.is_integer():
        max_tokens = int(max_tokens)  # As pandas writes a column with gaps.
    if max_tokens is not None and not (type(max_tokens) is int and max_tokens >= 1):
        raise ValueError(f"max_tokens is {max_tokens!r}; give a whole number of at least 1")
    if "messages" in fields:
        messages = fields["messages"]
        if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
            raise ValueError('"messages" must be a list of objects, each with a "role"')
        body = {"messages": [message | {"role": str(message["role"]).lower()} for message in messages]}
    elif isinstance(fields.get("prompt"), str) and fields["prompt"].strip():
        body = {"prompt": fields["prompt"]}
    else:
        raise ValueError('this row needs a "prompt" that is not empty, "messages" or "conversations"')
    return Row(body=body | {key: fields[key] for key in _PASSED_ON if key in fields}, max_tokens=max_tokens)


def _sharegpt_row(turns: Any) -> Row | None:
    """The conversation up to its first answer, whose length is the one to generate."""
    if not (isinstance(turns, list) and all(isinstance(t, dict) and {"from", "value"} <= t.keys() for t in turns)):
        raise ValueError('"conversations" must be a list of objects with "from" and "value"')
    messages: list[dict[str, str]] = []
    max_tokens = None
    for turn in turns:
        speaker = str(turn["from"]).lower()
        if (role := _ROLES.get(speaker, speaker)) in ("system", "user"):
            messages.append({"role": role, "content": str(turn["value"])})
        elif any(message["role"] == "user" for message in messages):
            max_tokens = max(len(str(turn["value"])) // 4, 1)  # English has about four letters to a token.
            break
    # The public ShareGPT files have some conversations in which no one asks anything.
    asked = any(message["role"] == "user" for message in messages)
    return Row(body={"messages": messages}, max_tokens=max_tokens) if asked else None
