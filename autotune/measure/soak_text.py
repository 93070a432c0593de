"""The soak's rounds of plain text."""

import contextlib
import functools
import itertools
import math
import random
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from autotune.engine.endpoint import Endpoint, EndpointError, RefusedError
from autotune.measure.exam import MOST_LOGPROBS, continue_prompt
from autotune.measure.natural_text import PROSE
from autotune.measure.passages import Step, Writer
from autotune.measure.quality import is_garbled
from autotune.measure.soak import Pattern, Round, Sent
from autotune.threads import all_at_once

_PATTERN, _EXPECTED = "\n" + " red green blue yellow black white" * 4 + " red green", "blueyellow"
"""The end of a prompt, and how any working model continues it. A garbled answer does not."""
_ANSWER = 12
_TURNS, USUAL_CONVERSATION, SLOWEST_CONVERSATION = 6, 32_768, 4
"""A conversation reaches this length in so many turns, unless that takes this many times a round's seconds."""
_LONG_PROMPTS, _LEAST_LONG = 4, 512
_MOST_STREAMS = 256


class WrongAnswerError(Exception):
    """A server that lives gave an answer that cannot be right."""


class TextTraffic:
    """The requests of one round. Each public method without arguments sends one kind."""

    def __init__(self, endpoint: Endpoint, order: Round) -> None:
        self._endpoint, self._order, self._draw = endpoint, order, random.Random(order.seed)
        self._context, self._answer = order.context - 1, min(_ANSWER, order.context // 4)
        self.requests, self.patterns = 0, list[Pattern]()
        try:
            writer = Writer(endpoint)
            self._head, self._text, self._ending = writer.head, writer.tokens(PROSE), writer.tokens(_PATTERN)
        except (RefusedError, LookupError, TypeError):
            self._head, self._text, self._ending = [], list(range(300, 1300)), []  # The server has no tokenizer.

    def conversations(self) -> Sent:
        """Two conversations side by side, each turn of which begins with the turn before."""
        order, began, longest = self._order, time.monotonic(), self._context - self._answer
        salts, length, speed = [uuid.uuid4().hex for _ in range(2)], 0, 0.0
        while length < longest:
            added = max(
                math.ceil(min(longest, USUAL_CONVERSATION) / _TURNS), length // 2 * (length >= USUAL_CONVERSATION)
            )
            allowed = order.seconds * (SLOWEST_CONVERSATION if length < USUAL_CONVERSATION else 1)
            if speed and time.monotonic() - began + added / speed > allowed:
                break
            added = min(added, longest - length)
            length += added
            lengths = length, max(length // 8, 1)
            waited, _ = all_at_once(self._asking(each, salt=salt) for each, salt in zip(lengths, salts, strict=True))
            speed = added / waited
        short = f"they reached {length:,} of {order.context:,} tokens in the time" * (length < longest)
        return Sent(reading_speed=speed, unreached=short)

    def mixed(self) -> Sent:
        """Long prompts arrive while short ones are being answered, and more short ones after them."""
        order = self._order
        room = min((order.capacity or math.inf) * 0.9, order.reading_speed * order.seconds / 2) / _LONG_PROMPTS
        length = int(min(max(room, _LEAST_LONG), self._context - self._answer))
        # The first answer must last until the last prompt has been read.
        answer = min(self._answer + _LONG_PROMPTS * length // order.step, self._context // 4)
        length = min(length, self._context - answer)
        calls = [self._asking(length - self._draw.randrange(length // 16 + 1), answer) for _ in range(_LONG_PROMPTS)]
        calls += (self._asking(self._draw.randint(1, min(length, 128))) for _ in range(4))
        self.beside_a_stream(lambda: all_at_once(calls))
        return Sent()

    def odd(self) -> Sent:
        """Prompts that look like a step of decoding, end at the edge of a block, or leave one token for a last step."""
        order, longest = self._order, self._context - self._answer
        self._ask_tiny_prompts(sorted({2, order.draft_depth + 1} - {1}))
        all_at_once(self._asking(min(length, longest)) for length in (15, 16, 17, 127, 128, 129))
        if order.step < min(longest, order.reading_speed * order.seconds):
            self._asking(order.step + 1)()
        return Sent()

    def cancelled(self) -> Sent:
        """Requests are dropped while their prompts are read and while they are answered, beside one that stays."""

        def drop(length: int, events: int) -> None:
            with contextlib.closing(self._stream(self.prompt(length), min(self._context - length, 256))) as stream:
                list(itertools.islice(stream, events))
                if events == 1 and order.reading_speed:  # It is only taken so far, and its reading has yet to begin.
                    time.sleep(length / order.reading_speed / 2)

        order, short = self._order, min(64, self._context // 2)
        long = max(int(min(order.step + short, order.reading_speed * order.seconds / 8, self._context // 2)), short)
        calls: list[Callable[[], object]] = [self._asking(short)]
        calls += (functools.partial(drop, *each) for each in ((short, 2), (short, 3), (long, 1), (long, 2)))
        all_at_once(calls)
        self._asking(short)()
        return Sent()

    def full_cache(self) -> Sent:
        """Prompts that nearly fill the cache, with answers that overlap and outgrow it."""
        order, before = self._order, self._endpoint.counters().preemptions
        if not (capacity := order.capacity):
            return Sent(unreached="the size of the cache is not known")
        if order.seqs * order.context <= capacity or order.seqs == 1:
            return Sent()  # No traffic can make this launch preempt.
        answer = min((capacity // order.step + 48) * (1 + order.draft_depth), self._context // 2)
        # The answers together must be longer than a prompt, since up to one prompt's room stays free.
        count = min(max(math.isqrt(2 * capacity // answer), capacity // (self._context - answer)) + 1, order.seqs)
        if count > _MOST_STREAMS or capacity > order.reading_speed * order.seconds:
            return Sent(unreached=f"its {capacity:,} tokens are too many to fill in the time")
        length = max(min(capacity // count - answer // 4, self._context - answer), 1)
        all_at_once(self._asking(length, answer) for _ in range(count + 1))
        return Sent(unreached="the server preempted no request" * (self._endpoint.counters().preemptions == before))

    def beside_a_stream(self, send: Callable[[], Any]) -> Any:
        """Call `send` while a sampled answer is being decoded, so that its requests join a mixed batch."""
        length = min(32, self._context // 2)
        sampling = {"temperature": 0.8, "top_p": 0.9}
        own = self._stream(self.prompt(length), min(64, self._context - length), **sampling)
        list(itertools.islice(own, 2))
        return all_at_once([send, lambda: _text_of(own)])[0]

    def prompt(self, length: int) -> list[int]:
        frame = len(self._head) + len(self._ending)
        body = itertools.islice(itertools.cycle(self._text), length - frame if length > frame else length)
        return [*self._head, *body, *self._ending] if length > frame else list(body)

    def _asking(self, length: int, tokens: int = 0, salt: str = "") -> Callable[[], float]:
        return functools.partial(self._ask, self.prompt(length), tokens or self._answer, salt or uuid.uuid4().hex)

    def _ask(self, prompt: list[int], tokens: int, salt: str) -> float:
        """Send a prompt and judge its answer. Returns the seconds to the first token."""
        sent, stream = time.monotonic(), self._stream(prompt, tokens, cache_salt=salt)
        # The stream's first item says only that the request was taken.
        first, waited = list(itertools.islice(stream, 2)), time.monotonic() - sent
        self._judge(prompt, tokens, _text_of([*first, *stream]))
        return waited

    def _judge(self, prompt: list[int], tokens: int, text: str) -> None:
        has_pattern = self._ending and prompt[-len(self._ending) :] == self._ending and tokens >= _ANSWER
        if not (self._order.judges_text and has_pattern):
            return
        right = _continues_pattern(text)
        if not (right or self._is_the_models_own(prompt, tokens, text)):
            raise WrongAnswerError(f"A prompt of {len(prompt):,} tokens got an empty or garbled answer: {text[:60]!r}.")
        self.patterns.append(Pattern(longest=len(prompt) * right, missed=not right))

    def _is_the_models_own(self, prompt: list[int], tokens: int, text: str) -> bool:
        """Whether the model, and not the launch, may be to blame for an answer that does not continue the pattern."""

        def continues(prompt: list[int]) -> bool:
            return _continues_pattern(_text_of(self._stream(prompt, tokens)))

        if len(set(text.strip())) < 2 or continues(prompt):  # The second try is without the cache.
            return False
        # Where the baseline never missed, one miss may be a near tie. Another on other text is damage.
        return len(prompt) > self._order.sure_depth or continues(self.prompt(len(prompt) * 15 // 16))

    def _ask_tiny_prompts(self, lengths: list[int]) -> None:
        """Send prompts too short for the pattern. Each is the start of an earlier answer, and must go on like it."""
        start = (self._head + self._text)[:1]

        def ask(prompt: list[int], steps: int) -> tuple[Step, ...]:
            return continue_prompt(self._endpoint, prompt, steps, MOST_LOGPROBS, uuid.uuid4().hex)

        with contextlib.suppress(RefusedError):  # Log-probabilities have a round of their own.
            earlier = ask(start, max(lengths) + 1) if self._order.judges_text else ()
            for length in lengths if earlier else ():
                first, second = ask([*start, *(step.token for step in earlier[: length - 1])], 2)
                same_text = first.token == earlier[length - 1].token
                if is_garbled(earlier[length - 1], first) or (same_text and is_garbled(earlier[length], second)):
                    raise WrongAnswerError(f"A prompt of {length} tokens got a garbled answer.")
        for length in (1, *lengths):
            self._asking(length, 3)()

    def _stream(self, prompt: list[int], tokens: int, **fields: Any) -> Any:
        self.requests += 1
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "cache_salt": uuid.uuid4().hex}
        return self._endpoint.stream(
            "/v1/completions", body | {"ignore_eos": True, "skip_special_tokens": False} | fields
        )


def _text_of(choices: Iterable[dict[str, Any]]) -> str:
    try:
        return "".join(choice.get("text") or "" for choice in choices)
    except TypeError:
        raise EndpointError("a stream carried something other than text") from None


def _continues_pattern(text: str) -> bool:
    """Whether the text goes on as the pattern does, and does not end in one letter over and over, as NaN gives."""
    letters = "".join(text.lower().split())
    return _EXPECTED in letters and len(set(letters[-8:])) > 1
