"""Sending one round of the soak, and the rounds that use a feature such as tools or images."""

import base64
import functools
import json
import struct
import zlib
from collections.abc import Callable
from typing import Any

from autotune.engine.endpoint import Endpoint, EndpointError
from autotune.measure.soak import Kind, Pattern, Round, Sent
from autotune.measure.soak_text import TextTraffic, WrongAnswerError
from autotune.threads import all_at_once

_SCORED_TOKENS = 6144
"""The length of a prompt that is sent with `prompt_logprobs`, which takes memory for each token and each word."""
_IMAGE_SIDE = 768
_CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 24}}, "required": ["city"]}
_TOOL = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Get today's weather in a city.", "parameters": _CITY},
}


def send_round(endpoint: Endpoint, order: Round) -> Sent:
    """Send one kind of traffic. A server that dies or fails a request of plain text raises EndpointError."""
    text = TextTraffic(endpoint, order)
    features = _Features(endpoint, order, text)
    senders: dict[Kind, Callable[[], Sent]] = {
        Kind.CONVERSATIONS: text.conversations,
        Kind.MIXED: text.mixed,
        Kind.ODD: text.odd,
        Kind.CANCELLED: text.cancelled,
        Kind.FULL_CACHE: text.full_cache,
        Kind.TOOLS: functools.partial(features.send, features.tools),
        Kind.STRUCTURED: functools.partial(features.send, features.structured),
        Kind.IMAGES: functools.partial(features.send, features.images),
        Kind.LOGPROBS: functools.partial(features.send, features.logprobs),
    }
    try:
        sent = senders[order.kind]()
    except WrongAnswerError as error:
        sent = Sent(handling="wrong" if order.judges_text else "unsure", evidence=str(error))
    return sent.but(requests=text.requests, pattern=functools.reduce(Pattern.plus, text.patterns, Pattern()))


class _Features:
    """The rounds that use a feature. Each returns whether its answer could be judged, or raises WrongAnswerError."""

    def __init__(self, endpoint: Endpoint, order: Round, text: TextTraffic) -> None:
        self._endpoint, self._order, self._text = endpoint, order, text

    def send(self, feature: Callable[[], bool]) -> Sent:
        try:
            return Sent(handling="right" if self._text.beside_a_stream(feature) else "unsure")
        except (LookupError, TypeError, ValueError) as error:
            raise WrongAnswerError(f"The answer is malformed ({type(error).__name__}: {error}).") from None
        except EndpointError as error:
            self._text.beside_a_stream(lambda: None)  # This raises if the request has killed the server.
            return Sent(handling="refused", evidence=str(error))

    def tools(self) -> bool:
        """Ask for a tool call in two turns, since speculation has been seen to break only the later one."""
        messages: list[dict[str, Any]] = []
        for number, city in enumerate(("Oslo", "Lima")):
            messages.append({"role": "user", "content": f"What is the weather in {city}? Use the tool."})
            choices = self._chat(messages, 256, tools=[_TOOL])
            if _ran_out(choices):
                return False
            calls = [call for choice in choices for call in choice["delta"].get("tool_calls") or ()]
            parts = [call.get("function") or {} for call in calls if not call.get("index")]
            name, arguments = ("".join(part.get(field) or "" for part in parts) for field in ("name", "arguments"))
            if name != "get_weather" or "city" not in json.loads(arguments):
                raise WrongAnswerError("It did not stream the tool call that it was asked for.")
            call = {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
            messages.append({"role": "assistant", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Sunny, 21 degrees."})
            messages.append({"role": "assistant", "content": "It is sunny, and 21 degrees."})
        return True

    def structured(self) -> bool:
        form = {"type": "json_schema", "json_schema": {"name": "city", "schema": _CITY}}
        choices = self._chat([{"role": "user", "content": "Name a city, in JSON."}], 48, response_format=form)
        if _ran_out(choices):
            return False
        if "city" not in json.loads(text := "".join(choice["delta"].get("content") or "" for choice in choices)):
            raise WrongAnswerError(f"Its answer does not fit the schema: {text[:60]!r}.")
        return True

    def images(self) -> bool:
        """Two images at once, and then the first again, from the server's cache."""

        def describe(shade: int) -> None:
            image = {"type": "image_url", "image_url": {"url": _image(self._order.seed + shade)}}
            self._chat([{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}], 8)

        all_at_once(functools.partial(describe, shade) for shade in (0, 128))
        describe(0)
        return True

    def logprobs(self) -> bool:
        order = self._order
        affordable = max(int(order.reading_speed * order.seconds), 64)
        prompt = self._text.prompt(min(_SCORED_TOKENS, affordable, order.context - 8))
        self._text.requests += 1
        body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 1}
        if len(self._endpoint.post("/v1/completions", body)["choices"][0]["prompt_logprobs"]) != len(prompt):
            raise WrongAnswerError("It did not score each token of a prompt.")
        return True

    def _chat(self, messages: list[dict[str, Any]], tokens: int, **fields: Any) -> list[dict[str, Any]]:
        self._text.requests += 1
        body = {"messages": messages, "max_tokens": min(tokens, self._order.context // 4), "temperature": 0}
        body |= {"chat_template_kwargs": {"enable_thinking": False}} | fields
        return [choice for choice in self._endpoint.stream("/v1/chat/completions", body) if choice]


def _ran_out(choices: list[dict[str, Any]]) -> bool:
    """Whether the answer ended at its limit. Reasoning counts towards that, so such an answer shows nothing."""
    return any(choice.get("finish_reason") == "length" for choice in choices)


def _image(shade: int) -> str:
    """A PNG of grey stripes, as a data URL."""

    def chunk(name: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    rows = b"".join(b"\0" + bytes([(shade + row) % 256]) * _IMAGE_SIDE for row in range(_IMAGE_SIDE))
    header = chunk(b"IHDR", struct.pack(">2I5B", _IMAGE_SIDE, _IMAGE_SIDE, 8, 0, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
