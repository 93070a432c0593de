"""Putting the questions of passages to a server, for as long as the time allows."""

import functools
import math
import time
import uuid
from collections.abc import Sequence

from autotune.engine.endpoint import Endpoint, RefusedError
from autotune.measure.natural_text import PROSE
from autotune.measure.passages import NEAR_DEPTH, Passage, Question, Step, Tokens, Writer
from autotune.measure.rows import Row
from autotune.record import Record
from autotune.threads import all_at_once

USUAL_DEPTH = 8192
"""Answers are measured to this depth wherever the context allows, however long that takes."""
MOST_LOGPROBS = 20
_QUICK_QUESTIONS, _LEAST_QUESTIONS, _MOST_AT_ONCE = 12, 8, 32
_REPEATED_QUESTIONS = 16
_DEEPER = 1.5
"""A further passage is worth its time only if it is this many times as deep as the last."""


class Answers(Record):
    """A server's replies to an exam."""

    tokenizer: Tokens = ()
    """The first token of a chat, and those of a fixed text. Servers that agree in them can share questions."""
    passages: tuple[Passage, ...] = ()
    repeats: tuple[Passage, ...] = ()
    """The first questions of each passage, answered again in smaller batches."""
    error: str = ""
    """Why the server gave no log-probabilities."""


class Exam(Record):
    """What to ask a server."""

    context: int
    like: Answers = Answers()
    """Another server's passages, to be asked again. Any others that are needed are written anew."""
    depth: int = 0
    """The depth to reach if time allows. With zero, the exam is quick: a few short questions."""
    rows: tuple[Row, ...] = ()
    is_reference: bool = False
    """Whether others will be compared with these answers. If not, a new passage can show only recall."""
    seconds: float = math.inf
    """The time for the questions of one passage, once it has been read."""


def take_exam(endpoint: Endpoint, exam: Exam) -> Answers:
    """The server's answers. An engine that fails raises EndpointError, since it has given none, right or wrong."""
    try:
        return _Sitting(endpoint, exam).run()
    except (RefusedError, LookupError, TypeError, ValueError) as error:
        return Answers(error=f"{type(error).__name__}: {error}"[:2000])


def continue_prompt(endpoint: Endpoint, prompt: list[int], steps: int, logprobs: int, salt: str) -> tuple[Step, ...]:
    """The greedy continuation of a prompt, with the likeliest tokens of each step."""
    body = {"prompt": prompt, "max_tokens": steps, "logprobs": logprobs, "cache_salt": salt, "temperature": 0}
    given = endpoint.post("/v1/completions", body | {"ignore_eos": True, "return_tokens_as_token_ids": True})
    listed = given["choices"][0]["logprobs"]
    return tuple(
        Step(token=_number(token), top={_number(other): round(value, 4) for other, value in top.items()})
        for token, top in zip(listed["tokens"], listed["top_logprobs"], strict=True)
    )


def _number(token: str) -> int:
    return int(token.removeprefix("token_id:"))


class _Sitting:
    def __init__(self, endpoint: Endpoint, exam: Exam) -> None:
        self._endpoint, self._exam, self._writer = endpoint, exam, Writer(endpoint)
        self._salt = uuid.uuid4().hex
        self._seconds_a_token = 0.0
        """What the fewest questions of the latest passage took, for each token of its depth."""

    def run(self) -> Answers:
        exam, tokenizer = self._exam, (*self._writer.head[:1], *self._writer.tokens(PROSE[:400]))
        given = [p for p in exam.like.passages if p.depth <= exam.context and exam.like.tokenizer == tokenizer]
        near, *others = given if given and given[0].kind == "near" else [self._writer.near(exam.context)]
        if not exam.depth:
            replies = self._ask(near, near.questions[:_QUICK_QUESTIONS])
            return Answers(tokenizer=tokenizer, passages=[near.but(replies=replies)])
        if exam.is_reference and (own := self._writer.own(exam.rows, exam.context)):
            others = [own]
        passages = list(map(self._answer, [near, *others]))
        for wanted in sorted({min(USUAL_DEPTH, exam.depth), exam.depth}):
            reached = max([NEAR_DEPTH, *(passage.depth for passage in passages if passage.kind == "deep")])
            if (depth := self._affordable(wanted)) >= _DEEPER * reached:
                passage = self._writer.deep(depth, few=depth > USUAL_DEPTH, facts_only=not exam.is_reference)
                passages.append(self._answer(passage))
        repeats = map(self._repeat, passages if exam.is_reference else ())
        return Answers(tokenizer=tokenizer, passages=passages, repeats=list(repeats))

    def _affordable(self, depth: int) -> int:
        while depth > USUAL_DEPTH and depth * self._seconds_a_token > 2 * self._exam.seconds:
            depth = max(depth // 2, USUAL_DEPTH)
        return depth

    def _answer(self, passage: Passage) -> Passage:
        """The passage with the questions that there was time for. They go in waves that double."""
        began, questions = time.monotonic(), passage.questions
        replies = self._ask(passage, questions[:1])
        read = time.monotonic()
        replies += self._ask(passage, questions[1:_LEAST_QUESTIONS])
        each = (time.monotonic() - read) / _LEAST_QUESTIONS
        self._seconds_a_token = (time.monotonic() - began) / passage.depth
        # Where reading the passage was slow, its questions may take as long again.
        deadline = read + max(self._exam.seconds, read - began)
        while wave := questions[len(replies) :][: min(len(replies), _MOST_AT_ONCE)]:
            if (sent := time.monotonic()) + each * len(wave) > deadline:
                break
            replies += self._ask(passage, wave)
            each = (time.monotonic() - sent) / len(wave)
        return passage.but(questions=questions[: len(replies)], replies=replies)

    def _repeat(self, passage: Passage) -> Passage:
        questions = passage.questions[: min(len(passage.questions) // 4, _REPEATED_QUESTIONS)]
        waves = (questions[start : start + 3] for start in range(0, len(questions), 3))
        return passage.but(text=(), replies=tuple(reply for wave in waves for reply in self._ask(passage, wave)))

    def _ask(self, passage: Passage, questions: Sequence[Question]) -> tuple[tuple[Step, ...], ...]:
        def ask(question: Question) -> tuple[Step, ...]:
            logprobs = 1 if question.fact else MOST_LOGPROBS
            return continue_prompt(self._endpoint, passage.prompt(question), question.steps, logprobs, self._salt)

        return tuple(all_at_once(functools.partial(ask, question) for question in questions))
