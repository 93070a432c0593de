"""The requests of a workload file, and the choice of a few that stand for all."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field

from autotune.record import Record

LETTERS_A_TOKEN = 4
"""The approximate characters per token of English. It is used only until a server has counted."""
_OUTPUT_COST = 4
"""The approximate cost of an output token, in prompt tokens."""


Message = dict[str, Any]


class Turn(Record):
    """A later request of a conversation, by what it adds to the one before."""

    content: str = ""
    """The user's next message, which follows the server's own answer."""
    messages: tuple[Message, ...] = ()
    """In a transcript, instead: the recorded answer, and the messages that followed it."""
    max_tokens: int | None = None
    tokens: int = 0
    """The tokens of `messages`, once a server has counted."""


class Row(Record):
    """One request, or one conversation."""

    body: dict[str, Any] = Field(default_factory=dict)
    """`prompt` or `messages`, and the request's other fields. A trace gives lengths only, and leaves it empty."""
    max_tokens: int | None = None
    capped: bool = False
    """Whether `max_tokens` is only a limit, and the model ends the answer. Otherwise it is the exact length."""
    later_turns: tuple[Turn, ...] = ()
    prompt_tokens: int | None = None
    """The prompt's length, from the trace or from the server's tokenizer."""
    blocks: tuple[int, ...] = ()
    block_tokens: int = 0
    """The tokens in each of `blocks`, with which the prompt begins. Blocks with the same id are the same text."""
    at: float | None = None
    """The send time, in seconds after the file's first request."""
    number: int | None = None
    """The row's index among the file's requests, if their order matters."""

    @property
    def length(self) -> int:
        """The prompt's tokens, estimated where they are not known."""
        return self.prompt_tokens or max(_letters(self.body) // LETTERS_A_TOKEN, 1)

    @property
    def is_transcript(self) -> bool:
        return bool(self.later_turns and self.later_turns[0].messages)

    @property
    def answer_lengths(self) -> list[int | None]:
        return [self.max_tokens, *(turn.max_tokens for turn in self.later_turns)]

    @functools.cached_property
    def depths(self) -> list[int]:
        """The prompt tokens of each request of a transcript."""
        added = (turn.tokens or letters_of(turn.messages) // LETTERS_A_TOKEN for turn in self.later_turns)
        return list(itertools.accumulate(added, initial=self.length))

    @property
    def has_media(self) -> bool:
        contents = (message.get("content") for message in self.body.get("messages", ()))
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return any(isinstance(part, dict) and "text" not in part and "refusal" not in part for part in parts)

    def capped_at(self, tokens: int) -> "Row":
        return self.but(max_tokens=self.max_tokens and min(self.max_tokens, tokens))

    def shortened(self, most_tokens: int) -> "Row":
        """Its first request alone, with a short answer."""
        return self.but(max_tokens=min(self.max_tokens or most_tokens, most_tokens), later_turns=())


def sample_rows(rows: Sequence[Row], count: int, keep_rate: bool = False) -> tuple[Row, ...]:
    """A representative sample of `count` rows, in the file's order."""
    if count >= len(rows):
        return tuple(rows)
    if rows[0].number is not None:
        return _typical_window(rows, count, keep_rate)
    by_work = sorted(range(len(rows)), key=lambda at: _work(rows[at]))
    return tuple(rows[at] for at in sorted(by_work[int((step + 0.5) * len(rows) / count)] for step in range(count)))


def rate_of(rows: Sequence[Row]) -> float | None:
    """The requests a second, if the rows have send times that differ."""
    span = (rows[-1].at or 0) - (rows[0].at or 0)
    return ((rows[-1].number or 0) - (rows[0].number or 0)) / span if span > 0 else None


def _typical_window(rows: Sequence[Row], count: int, keep_rate: bool) -> tuple[Row, ...]:
    """The run of rows whose lengths, and rate, are nearest to the whole's. A run keeps the bursts and the reuse."""

    def miss(values: Sequence[float]) -> Any:
        sums = np.cumsum([0, *values])
        return np.abs(np.log((sums[count:] - sums[:-count]) / count / np.mean(values)))

    prompts = np.array([row.length for row in rows], dtype=float)
    # The squares stand for the long prompts, which decide memory and the slow percentiles.
    distance = miss(list(prompts)) + miss(list(prompts**2)) / 4 + miss([row.max_tokens or 1 for row in rows])
    if keep_rate and count > 1 and (rate := rate_of(rows)):
        times = np.array([row.at or 0 for row in rows])
        spans = np.maximum(times[count - 1 :] - times[: len(rows) - count + 1], 1e-9)
        distance += 2 * np.abs(np.log((count - 1) / spans / rate))
    start = int(np.argmin(distance))
    return tuple(rows[start : start + count])


def _work(row: Row) -> int:
    return row.length * (1 + len(row.later_turns)) + _OUTPUT_COST * (row.max_tokens or 0) * (not row.capped)


def _letters(body: dict[str, Any]) -> int:
    prompt = body.get("prompt", "")
    if isinstance(prompt, list):
        return len(prompt) * LETTERS_A_TOKEN
    return len(prompt) + letters_of(body.get("messages", ())) + len(str(body.get("tools", "")))


def letters_of(messages: Sequence[Message]) -> int:
    contents = [message.get("content") or "" for message in messages]
    parts = (part for content in contents for part in (content if isinstance(content, list) else [content]))
    texts = (part.get("text", "") if isinstance(part, dict) else part for part in parts)
    return sum(len(str(text)) for text in texts) + sum(len(str(message.get("tool_calls", ""))) for message in messages)
