"""Conversations that grow, as a coding agent's do: the requests that each agent of a load sends, turn by turn."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

from autotune.measure.natural_text import code_text
from autotune.measure.rows import Message, Row
from autotune.measure.workload import Workload
from autotune.record import Record

PAUSES = tuple(5.2 * math.exp(1.18 * NormalDist().inv_cdf((eighth + 0.5) / 8)) for eighth in range(8))
"""The seconds that an agent's tools and user take between two turns. They are the eighths of a log-normal with the
median of 5.2 s and the 99th percentile of 81 s that vLLM's blog of 2026-05-06 gives for 610 Codex traces."""
MEAN_PAUSE = fmean(PAUSES)
_BLOCK_LETTERS, _LETTERS_A_TOKEN = 8192, 6
_FRAME_TOKENS = 32
"""About what the instruction and the chat template add to a turn."""
_SYSTEM = "You are a coding agent. Answer with code alone. The project so far:\n"
_EDIT = "Output of `cat module_{turn}.py`:\n{text}\nAdd a comment to this part, and print it again in full:\n{part}"
_SEARCH = (
    "Output of `grep -A40 def module_{turn}.py`:\n{text}\nRename the first variable here, and print the result:\n{part}"
)


class Corpus(Record):
    """Source code, with the place of some of its tokens, so that it can be cut by the server's count."""

    text: str = ""
    tokens: tuple[int, ...] = (0,)
    """The tokens before each block of the text, and in all of it."""

    @classmethod
    def of(cls, tokens: int, count: Callable[[str], int]) -> "Corpus":
        blocks = 1 << (tokens * _LETTERS_A_TOKEN // _BLOCK_LETTERS + 1).bit_length()
        text = code_text(blocks * _BLOCK_LETTERS)
        counts = (count(text[start : start + _BLOCK_LETTERS]) for start in range(0, len(text), _BLOCK_LETTERS))
        return cls(text=text, tokens=tuple(itertools.accumulate(counts, initial=0)))

    def cut(self, start: int, tokens: int) -> str:
        """So many tokens of the text, which goes round at its end."""
        start, letters = start % self.tokens[-1], np.arange(len(self.tokens)) * _BLOCK_LETTERS
        first, last = np.interp([start, start + max(tokens, 0)], self.tokens, letters).astype(int)
        rest = start + tokens - self.tokens[-1]
        return self.text[first:last] + (self.cut(0, rest) if rest > 0 else "")


class Agent:
    """One lane of a load, which holds one conversation at a time.

    In a load `at_depth` it starts in the middle of one. Its history is then the same in every load, so that only the
    first load on a server has to read it, and a mark that differs from load to load makes the turns after it new.
    """

    def __init__(self, workload: Workload, corpus: Corpus, seed: int, lane: int) -> None:
        self._workload, self._corpus, self._seed, self._lane, self._lap = workload, corpus, seed, lane, 0
        each = math.ceil((workload.ramp + workload.requests) / workload.in_flight)
        row, turn = workload.place_of(lane)
        self._row: Row | None = workload.rows[row] if workload.rows else None
        self._turns = 1 + len(self._row.later_turns) if self._row else workload.turns
        self._turn = min(max(min(turn - each // 2, self._turns - each), 1), self._turns - 1) * workload.at_depth
        # A short load holds no first prompt, so each of its turns takes a share of one.
        lacks_start = workload.at_depth and self._turn + each <= self._turns
        self._extra = round(workload.mean_read - workload.turn_tokens.mean) * lacks_start
        self._history = [message for turn in range(self._turn) for message in self._exchange(turn)]
        self._mark = f"[{seed % 10**6}] "

    def filling(self) -> dict[str, Any] | None:
        """The request that brings the conversation so far into the cache. None at its start."""
        *others, last = self._asking(self._turn)
        return self._body([*self._history, *others, last | {"content": "."}], 1) if self._turn else None

    def request(self) -> dict[str, Any]:
        *others, last = self._asking(self._turn, self._extra)
        self._history += [*others, _marked(last, self._mark)]
        self._mark = ""
        return self._body(self._history, min(self._answer_tokens(self._turn), self._workload.answer_cap or 10**9))

    def answered(self, text: str, prompt_tokens: int, output_tokens: int) -> None:
        """Take the answer into the history. A conversation that is over, or would not fit, gives way to a new one."""
        self._turn += 1
        # As text, random tokens come to more tokens than they were.
        said = min(len(text.encode()), 3 * output_tokens)
        if self._turn < self._turns and self._row:
            self._history += self._recorded_answer(self._turn - 1)
        elif self._turn < self._turns and prompt_tokens + said <= self._workload.deepest_history:
            self._history.append({"role": "assistant", "content": text})
        else:
            self._lap, self._turn, self._history, self._extra = self._lap + 1, 0, [], 0
            self._mark = f"[{self._seed % 10**6}-{self._lap}] "

    def pause(self, turns_sent: int) -> float:
        """The seconds to wait before the next turn. Before the first, an agent is somewhere within a pause."""
        pause = PAUSES[(3 * self._lane + 5 * turns_sent) % len(PAUSES)] * self._workload.pauses
        return pause if turns_sent else pause * (self._lane * 0.618 % 1)

    def _body(self, messages: list[Message], tokens: int) -> dict[str, Any]:
        workload, own = self._workload, self._row.body if self._row else {}
        # Two agents with one transcript must not share its cache.
        salt = f"agent {self._lane}" if self._row else "agents" if workload.at_depth else str(self._seed)
        sampling = {"temperature": own.get("temperature", 0.8 * workload.natural), "ignore_eos": not workload.natural}
        return own | sampling | {"messages": list(messages), "max_tokens": tokens, "cache_salt": salt}

    def _exchange(self, turn: int) -> list[Message]:
        """A turn of the history, with an answer that no server gave."""
        if self._row:
            return [*self._asking(turn), *self._recorded_answer(turn)]
        answer = self._corpus.cut(self._start(turn), self._answer_tokens(turn))
        return [*self._asking(turn), {"role": "assistant", "content": answer}]

    def _recorded_answer(self, turn: int) -> list[Message]:
        assert self._row
        return list(self._row.later_turns[turn].messages[:1])

    def _asking(self, turn: int, extra: int = 0) -> list[Message]:
        """What a turn adds after the last answer: the output of a tool, and a part of it to print again, changed."""
        if self._row:
            return list(self._row.later_turns[turn - 1].messages[1:] if turn else self._row.body["messages"])
        workload, draw = self._workload, self._draw("prompt", turn)
        shared = workload.shared_tokens * (not turn)
        tokens = draw.randint(*(workload.turn_tokens if turn else workload.prompt_tokens)) + extra - shared
        part = min(self._answer_tokens(turn), tokens // 3)
        cut = functools.partial(self._corpus.cut, self._start(turn))
        text = (_SEARCH if turn % 3 == 2 else _EDIT).format(
            turn=turn, text=cut(tokens - part - _FRAME_TOKENS), part=cut(part)
        )
        system = [{"role": "system", "content": _SYSTEM + self._corpus.cut(0, shared - 16)}] * bool(shared)
        return [*system, {"role": "user", "content": f"Task {self._lane}. " * (not turn) + text}]

    def _answer_tokens(self, turn: int) -> int:
        recorded = self._row and self._row.answer_lengths[turn]
        return recorded or self._draw("answer", turn).randint(*self._workload.output_tokens)

    def _start(self, turn: int) -> int:
        return self._draw("start", 0).randrange(self._corpus.tokens[-1]) + self._workload.depth_at(turn - 1) * bool(
            turn
        )

    def _draw(self, what: str, turn: int) -> random.Random:
        return random.Random(f"{what}-{self._lane}-{self._lap}-{turn}")


def _marked(message: Message, mark: str) -> Message:
    content = message.get("content") or ""
    if not mark:
        return message
    return message | {
        "content": mark + content if isinstance(content, str) else [{"type": "text", "text": mark}, *content]
    }
