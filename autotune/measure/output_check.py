"""Whether a server still gives the baseline's answers. docs/trust.md has the calibration."""

import itertools
import json
import math
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any

from pydantic import Field

from autotune.engine.endpoint import Endpoint, RefusedError
from autotune.measure.natural_text import PROSE
from autotune.record import Record

FORCED_LIMIT = 0.35
"""Nats: the mean change in the log-probability of each token of forced text."""
DECODED_LIMIT = 0.3
"""The mean share of probability that moved between tokens, in the steps decoded after one prompt."""
FLIP_LIMIT = 2.5
"""Nats: how far behind, for the reference, a token may be that the server decodes in its place."""
DEGENERATE_SURPRISE = 6.5
"""Nats a token. Small real models need about 3 for this prose; random weights need over 10."""

# Scoring forced text takes memory for prompt x vocabulary, so those prompts are short. Long prompts are
# compared by the distribution of each token that follows them.
_FORCED_TOKENS, _FORCED_STARTS = 48, (0, 150, 300)
_PROMPT_LENGTHS = (24, 100, 380, 760)
_DECODED_TOKENS = 8
_MOST_REUSED = 4608
"""A hybrid model caches whole blocks only, of up to about 4,300 tokens."""
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get today's weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


class Step(Record):
    token: str
    top: dict[str, float]


class Answers(Record):
    forced: tuple[float, ...] = ()
    decoded: tuple[list[Step], ...] = ()
    cold: list[Step] = Field(default_factory=list)
    warm: list[Step] = Field(default_factory=list)
    """One prompt is answered twice, the second time from the prefix cache, where the workload reuses prefixes."""
    tool_calls: int = 0
    """Of two turns that each need a call, so many gave a well-formed one."""
    error: str = ""


class Drift(Record):
    forced: float
    decoded: float
    flip: float


class Questions(Record):
    """What to ask a server, besides the fixed prompts."""

    context: int
    tools: bool = False
    reused_tokens: int = 0
    """A prompt of this length is asked again on a warm cache."""


def collect_answers(endpoint: Endpoint, questions: Questions) -> Answers:
    """All prompts go at once, so that batched kernels run, and under a new salt, so that the cache is written.

    An engine that fails raises EndpointError: it has given no answer, right or wrong.
    """
    try:
        tokens, context = endpoint.tokenize(PROSE), questions.context
        forced = [tokens[start : start + min(_FORCED_TOKENS, context - 1)] for start in _FORCED_STARTS]
        prompts = [tokens[:length] for length in _PROMPT_LENGTHS if length + _DECODED_TOKENS <= context]
        with ThreadPoolExecutor(len(forced) + len(prompts)) as threads:
            scored = threads.map(lambda prompt: _force(endpoint, prompt), forced)
            decoded = threads.map(lambda prompt: _decode(endpoint, prompt), prompts)
            answers = Answers(forced=[value for values in scored for value in values], decoded=list(decoded))
        if length := min(questions.reused_tokens, _MOST_REUSED, context - _DECODED_TOKENS):
            prompt, salt = list(itertools.islice(itertools.cycle(tokens), length)), uuid.uuid4().hex
            answers = answers.but(
                cold=_decode(endpoint, prompt, cache_salt=salt), warm=_decode(endpoint, prompt, cache_salt=salt)
            )
        # These have no salt, so a second round finds them in the cache.
        rounds = questions.tools * (2 if length else 1)
        return answers.but(tool_calls=min((_call_tools(endpoint) for _ in range(rounds)), default=0))
    except (RefusedError, LookupError, TypeError, ValueError) as error:
        return Answers(error=f"{type(error).__name__}: {error}"[:2000])


def why_unusable(reference: Answers) -> str:
    """Why these answers cannot serve as a reference; empty if they can."""
    if reference.error:
        return f"The output check says nothing here: the baseline gave no log-probabilities ({reference.error})."
    if (surprise := -fmean(reference.forced)) > DEGENERATE_SURPRISE:
        return (
            f"The baseline's own output looks degenerate ({surprise:.1f} nats a token on plain English, where a "
            "working model needs about 3), so the output check says nothing. Check its answers by hand."
        )
    return ""


def measure_drift(reference: Answers, answers: Answers) -> Drift:
    decoded, flip = _decoding_drift(reference.decoded, answers.decoded)
    forced = fmean(abs(ours - theirs) for ours, theirs in zip(reference.forced, answers.forced, strict=False))
    return Drift(forced=forced, decoded=decoded, flip=flip)


def _decoding_drift(reference: Sequence[list[Step]], answers: Sequence[list[Step]]) -> tuple[float, float]:
    """The figures for DECODED_LIMIT and FLIP_LIMIT."""
    decoded, flip = 0.0, 0.0
    for expected, got in zip(reference, answers, strict=False):
        moved = []
        # After the first different token the two continue different texts.
        for ours, theirs in zip(expected, got, strict=False):
            moved.append(_probability_moved(ours.top, theirs.top))
            if ours.token != theirs.token:
                flip = max(flip, ours.top[ours.token] - ours.top.get(theirs.token, min(ours.top.values())))
                break
        decoded = max(decoded, fmean(moved) if moved else 1.0)
    return decoded, flip


def find_corruption(reference: Answers, answers: Answers) -> str:
    """What is wrong with the answers; empty if they drift no more than another kernel would make them."""
    if answers.error:
        return f"It could not answer the fixed prompts ({answers.error})."
    drift = measure_drift(reference, answers)
    if not drift.forced <= FORCED_LIMIT:
        return f"Log-probabilities of fixed text moved by {drift.forced:.2f} nats a token; {FORCED_LIMIT} is allowed."
    if not drift.decoded <= DECODED_LIMIT:
        return f"{drift.decoded:.0%} of the probability moved to other tokens; {DECODED_LIMIT:.0%} is allowed."
    if drift.flip > FLIP_LIMIT:
        return f"It decoded a token that the baseline rates {drift.flip:.1f} nats below its own."
    moved, flip = _decoding_drift([answers.cold], [answers.warm]) if answers.cold else (0, 0)
    if not moved <= DECODED_LIMIT or flip > FLIP_LIMIT:
        return "It answers a prompt differently once that comes from the prefix cache."
    if answers.tool_calls < reference.tool_calls:
        return "It did not make a tool call that the baseline makes."
    return ""


def _complete(endpoint: Endpoint, prompt: list[int], **fields: Any) -> Any:
    body = {"prompt": prompt, "temperature": 0, "cache_salt": uuid.uuid4().hex, **fields}
    return endpoint.post("/v1/completions", body)["choices"][0]


def _force(endpoint: Endpoint, prompt: list[int]) -> list[float]:
    scored = _complete(endpoint, prompt, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"]
    return [float(entry[str(token)]["logprob"]) for token, entry in zip(prompt[1:], scored[1:], strict=True)]


def _decode(endpoint: Endpoint, prompt: list[int], **more: Any) -> list[Step]:
    fields = {"max_tokens": _DECODED_TOKENS, "ignore_eos": True, "logprobs": 20, "return_tokens_as_token_ids": True}
    logprobs = _complete(endpoint, prompt, **fields, **more)["logprobs"]
    return [Step(token=token, top=top) for token, top in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)]


def _probability_moved(ours: dict[str, float], theirs: dict[str, float]) -> float:
    """Total variation distance, over the tokens that either side lists."""
    return sum(abs(math.exp(ours.get(t, -99)) - math.exp(theirs.get(t, -99))) for t in ours.keys() | theirs) / 2


def _call_tools(endpoint: Endpoint) -> int:
    """Two turns, because speculation has been seen to break only the later ones."""
    messages: list[dict[str, Any]] = []
    for turn, city in enumerate(("Oslo", "Lima")):
        messages.append({"role": "user", "content": f"What is the weather in {city}? Use the tool."})
        body = {"messages": messages, "tools": [_TOOL], "temperature": 0, "max_tokens": 512}
        try:
            call = endpoint.post("/v1/chat/completions", body)["choices"][0]["message"]["tool_calls"][0]
            if call["function"]["name"] != "get_weather" or "city" not in json.loads(call["function"]["arguments"]):
                return turn
        except (RefusedError, LookupError, TypeError, ValueError):
            return turn
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Sunny, 21 degrees."})
        messages.append({"role": "assistant", "content": "It is sunny, and 21 degrees."})
    return 2
