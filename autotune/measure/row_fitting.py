"""Fitting a file's requests to a server: its context and its models. Whatever that changes is said."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pydantic import Field

from autotune.engine.endpoint import Endpoint, RefusedError
from autotune.errors import InputError
from autotune.measure.rows import Row, Turn, letters_of
from autotune.measure.workload import Span, Workload
from autotune.record import Record

DEFAULT_CAP = 512
"""The `max_tokens` of a request that has none, without which a model that rambles would fill the context."""
_CAP_FOR_RANDOM_WEIGHTS = 128
_LEAST_ROOM_A_TURN = 16
_FOR_THE_TOKENIZER = (
    *("prompt", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens", "mm_processor_kwargs"),
)
_THREADS = 8


class Counted(Record):
    """What a server says about a file's requests."""

    lengths: tuple[int | str, ...]
    """Each row's prompt tokens, or why the server refuses it."""
    models: tuple[str, ...] = ()
    deepest: dict[int, int | str] = Field(default_factory=dict)
    """The same for the last request of each transcript, by the row's index."""


class Fitted(NamedTuple):
    workload: Workload
    notices: list[str]


def tokens_of(endpoint: Endpoint, row: Row) -> list[int]:
    """The tokens of a row's first prompt, through the server's chat template if it has messages."""
    if isinstance(prompt := row.body.get("prompt"), list):
        return prompt
    return list(endpoint.post("/tokenize", {k: row.body[k] for k in _FOR_THE_TOKENIZER if k in row.body})["tokens"])


def count_rows(endpoint: Endpoint, rows: Sequence[Row]) -> Counted:
    def count(row: Row) -> int | str:
        if not has_tokenizer or not row.body or isinstance(row.body.get("prompt"), list):
            return row.length
        try:
            return len(tokens_of(endpoint, row))
        except RefusedError as error:
            return re.split(r"['\"]input", str(error))[0][:300]  # What follows would quote the user's text.

    try:
        has_tokenizer = bool(endpoint.tokenize("Hello"))
    except (RefusedError, LookupError, TypeError):
        has_tokenizer = False  # `bench` may be pointed at a proxy.
    models = list(endpoint.models)
    with ThreadPoolExecutor(_THREADS) as threads:
        whole = {index: _last_request(row) for index, row in enumerate(rows) if row.is_transcript}
        deepest = dict(zip(whole, threads.map(count, whole.values()), strict=True))
        return Counted(lengths=tuple(threads.map(count, rows)), models=models, deepest=deepest)


def _last_request(row: Row) -> Row:
    later = (message for turn in row.later_turns for message in turn.messages)
    return Row(body=row.body | {"messages": [*row.body["messages"], *later]})


def _with_counted_turns(row: Row, deepest: int) -> Row:
    """The transcript with its tokens shared among its turns by their letters."""
    letters = [max(letters_of(turn.messages), 1) for turn in row.later_turns]
    each = (deepest - row.length) / sum(letters)
    turns = (turn.but(tokens=max(round(n * each), 1)) for turn, n in zip(row.later_turns, letters, strict=True))
    return row.but(later_turns=tuple(turns))


def fit_rows(workload: Workload, counted: Counted, context: int, random_weights: bool = False) -> Fitted:
    changes, rows = Counter[str](), []
    for index, (row, length) in enumerate(zip(workload.rows, counted.lengths, strict=True)):
        deepest = counted.deepest.get(index, 0)
        if isinstance(length, str) or isinstance(deepest, str):
            first = next((change for change in changes if change.startswith("refused")), None)
            changes[
                first or f"refused by the server, and not sent ({length if isinstance(length, str) else deepest})"
            ] += 1
            continue
        row = _with_served_model(row.but(prompt_tokens=max(length, 1)), counted.models, changes)
        row = _with_counted_turns(row, deepest) if deepest else row
        row = _with_limit(row, random_weights, changes)
        if fitting := _within_context(row, context, workload.output_tokens.high, changes):
            rows.append(fitting)
    notices = [f"{count:,} of the file's requests: {change}." for change, count in changes.items()]
    if not rows:
        raise InputError(f"No request in the workload file can be sent. {' '.join(notices)}")
    prompts = [depth for row in rows for depth in (row.depths if row.is_transcript else [row.length])]
    outputs = [row.max_tokens or workload.output_tokens.high for row in rows]
    own_lengths = any(row.max_tokens for row in rows)
    if own_lengths:
        rows = [row.but(max_tokens=output) for row, output in zip(rows, outputs, strict=True)]
        rows = [row.but(later_turns=tuple(_with_output(row.later_turns, workload))) for row in rows]
    fitted = workload.but(
        rows=tuple(rows),
        prompt_tokens=Span(min(prompts), max(prompts)),
        output_tokens=Span(min(outputs), max(outputs)) if own_lengths else workload.output_tokens,
    )
    return Fitted(fitted, notices)


def _with_output(turns: Sequence[Turn], workload: Workload) -> list[Turn]:
    return [turn.but(max_tokens=turn.max_tokens or workload.output_tokens.high) for turn in turns]


def _with_served_model(row: Row, served: Sequence[str], changes: Counter[str]) -> Row:
    if not served or row.body.get("model", served[0]) in served:
        return row
    changes[f"sent to {served[0]}, since the server has no model or adapter {str(row.body['model'])[:80]}"] += 1
    return row.but(body={name: value for name, value in row.body.items() if name != "model"})


def _with_limit(row: Row, random_weights: bool, changes: Counter[str]) -> Row:
    if row.capped and random_weights:
        changes[
            f"cut to {_CAP_FOR_RANDOM_WEIGHTS} output tokens at most, since random weights never end an answer"
        ] += 1
        return _with_caps(row, _CAP_FOR_RANDOM_WEIGHTS)
    if row.capped and not row.max_tokens:
        changes[f"given a max_tokens of {DEFAULT_CAP}, for want of their own"] += 1
        return _with_caps(row, DEFAULT_CAP)
    return row


def _within_context(row: Row, context: int, usual_output: int, changes: Counter[str]) -> Row | None:
    """The row cut to fit the context, by a lower cap or fewer turns. None if its first request is too long."""

    def room(turns: Sequence[Turn]) -> int:
        """The tokens left for the answers. Later turns are not tokenized, so this errs on the safe side."""
        return context - row.length - sum(len(turn.content.encode()) // 2 + 32 for turn in turns)

    def fits(turns: Sequence[Turn]) -> bool:
        if row.capped:
            return room(turns) > _LEAST_ROOM_A_TURN * len(turns)
        return room(turns) >= sum(tokens or usual_output for tokens in (row.max_tokens, *(t.max_tokens for t in turns)))

    if row.is_transcript:
        # The depths between the first and the last are estimates.
        needs = (1.05 * at + (out or usual_output) for at, out in zip(row.depths, row.answer_lengths, strict=True))
        count = sum(1 for _ in itertools.takewhile(lambda tokens: tokens + _LEAST_ROOM_A_TURN <= context, needs))
        kept = row.later_turns[: count - 1] if count else None
    else:
        kept = next(
            (row.later_turns[:n] for n in range(len(row.later_turns), -1, -1) if fits(row.later_turns[:n])), None
        )
    if kept is None:
        changes[f"not sent, since they do not fit the context of {context:,} tokens; raise --max-model-len"] += 1
        return None
    if kept != row.later_turns:
        changes["ended before their last turn, which would not fit the context"] += 1
    fitting, each = row.but(later_turns=kept), room(kept) // (len(kept) + 1)
    if row.capped and (row.max_tokens or 0) > each:
        changes["given a lower max_tokens, so as to fit the context"] += 1
        return _with_caps(fitting, each)
    return fitting


def _with_caps(row: Row, most: int) -> Row:
    turns = tuple(turn.but(max_tokens=min(turn.max_tokens or most, most)) for turn in row.later_turns)
    return row.but(max_tokens=min(row.max_tokens or most, most), later_turns=turns)
