"""The texts and questions by which a server's answers are measured.

A question is the start of a passage, which the server continues for a few tokens. Questions share their passage in the
prefix cache, so they read the KV cache as production does. They ask for no log-probabilities of a prompt, which would
take memory that a tight launch does not have.
"""

import contextlib
import functools
import itertools
import random
from collections.abc import Sequence
from typing import Literal

from autotune.engine.endpoint import Endpoint, RefusedError
from autotune.measure.natural_text import PROSE, natural_texts
from autotune.measure.row_fitting import tokens_of
from autotune.measure.rows import Row
from autotune.record import Record

NEAR_DEPTH = 384
_STEPS, _LONG_STEPS = 8, 24
"""The tokens decoded for a question. A slow server answers only the first few questions, so those get more."""
_LONG_QUESTIONS = 8
_NEAR_QUESTIONS, _DEEP_QUESTIONS, _FACTS = 64, 128, 32
_BLOCK = 704
"""Prose and code take turns in blocks of this many tokens. Over two of them, 128 questions are 11 tokens apart, and so
end at every place within a block of the cache."""
_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"

Tokens = tuple[int, ...]


class Step(Record):
    """One decoded token, with the log-probabilities of the likeliest tokens in its place."""

    token: int
    top: dict[int, float]


class Question(Record):
    """A prompt that is the first `cut` tokens of a passage, followed by `tail`."""

    cut: int = 0
    tail: Tokens = ()
    steps: int = _STEPS
    fact: Tokens = ()
    """The right answer, if the question asks for a fact from the start of the passage."""


class Passage(Record):
    """A text with its questions, and a server's replies to the first of them."""

    kind: Literal["near", "deep", "own"]
    """A short text, a long one, or the user's own requests."""
    text: Tokens = ()
    questions: tuple[Question, ...]
    replies: tuple[tuple[Step, ...], ...] = ()

    @property
    def depth(self) -> int:
        """The context that its longest question needs."""
        return max(question.cut + len(question.tail) + question.steps for question in self.questions)

    def prompt(self, question: Question) -> list[int]:
        return [*self.text[: question.cut], *question.tail]

    def truth(self, question: Question) -> Tokens:
        """The tokens with which the real text goes on."""
        return question.fact if question.tail else self.text[question.cut :][: question.steps]


class Writer:
    """Writes passages in the tokens of one server."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    @functools.cached_property
    def head(self) -> list[int]:
        """The tokens before a text: the BOS token and the chat template, up to the start of the model's own turn."""
        messages = [
            {"role": "user", "content": "Please read out my notes."},
            {"role": "assistant", "content": "Notes:"},
        ]
        chat = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        with contextlib.suppress(RefusedError):  # A base model has no chat template.
            return list(self._endpoint.post("/tokenize", chat)["tokens"])
        return self._endpoint.tokenize("Notes:")

    def tokens(self, text: str) -> list[int]:
        return self._endpoint.tokenize(text, special_tokens=False)

    def near(self, context: int) -> Passage:
        text = (self.head + self.tokens(f"\n\n{PROSE}"))[: min(NEAR_DEPTH, context - 1)]
        start = min(len(self.head) + _STEPS, len(text) // 2)
        return Passage(kind="near", text=text, questions=_spread(start, len(text) - _STEPS, _NEAR_QUESTIONS))

    def deep(self, depth: int, few: bool, facts_only: bool) -> Passage:
        """Facts, then prose and code. The questions continue its last part, or ask for one of the facts."""
        draw, facts = random.Random(0), []
        for _ in range(min(_FACTS, depth // 64)):
            asked, code = f"\nCode {''.join(draw.sample(_LETTERS, 4))}-", str(draw.randrange(10**4, 10**5))
            facts.append((self.tokens(asked), self.tokens(code)))
        text = self.head + [token for asked, code in facts for token in (*asked, *code)] + self.tokens("\n\n")
        sources = [self.tokens(source) for source in natural_texts(depth // 2)]
        for start in range(0, depth, _BLOCK):
            text += [token for source in sources for token in source[start : start + _BLOCK]]
        text = text[: depth - 2 * _LONG_STEPS]
        draw.shuffle(facts)
        recall = [Question(cut=len(text), tail=asked, steps=len(code), fact=code) for asked, code in facts]
        going_on = _spread(len(text) - min(2 * _BLOCK, len(text) // 3), len(text), _FACTS if few else _DEEP_QUESTIONS)
        going_on = [q.but(steps=_LONG_STEPS) if n < _LONG_QUESTIONS else q for n, q in enumerate(going_on)]
        mixed = filter(None, itertools.chain.from_iterable(itertools.zip_longest(going_on, recall)))
        return Passage(kind="deep", text=text, questions=recall if facts_only else list(mixed))

    def own(self, rows: Sequence[Row], context: int) -> Passage | None:
        """The user's requests, each whole. None if no request fits the context."""
        questions = []
        for row in rows:
            with contextlib.suppress(RefusedError):
                questions.append(Question(tail=tokens_of(self._endpoint, row), steps=_LONG_STEPS))
        fitting = [question for question in questions if 0 < len(question.tail) <= context - question.steps]
        return Passage(kind="own", questions=fitting) if fitting else None


def _spread(start: int, end: int, count: int) -> list[Question]:
    """Questions at even distances, shuffled so that the first few stand for all. The shortest fills the cache first."""
    first, *others = range(start, max(end, start + 1), max((end - start) // count, 1))[:count]
    return [Question(cut=cut) for cut in (first, *random.Random(0).sample(others, len(others)))]
