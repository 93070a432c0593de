"""One streamed answer. Parsing every chunk would make the client the limit, so most are only timed."""

import json
from typing import Any

# Enough for the chunks that end a stream: the finish reason, the usage, an error.
_TAIL_BYTES = 4096
_CONTENT = ("content", "reasoning", "reasoning_content", "tool_calls")


class StreamedAnswer:
    def __init__(self, keep_text: bool) -> None:
        self.text, self.last = "", 0.0
        self._keep_text, self._tail, self._unparsed = keep_text, b"", b""
        self._first_content = self._first_token = 0.0

    @property
    def first(self) -> float:
        """When the first content came. Random tokens may have no text at all, and then any token counts."""
        return self._first_content or self._first_token or self.last

    def feed(self, data: bytes, now: float) -> bool:
        """Returns whether the data was more than a comment, which only keeps the connection alive."""
        self._tail = self._tail[-_TAIL_BYTES:] + data
        if self._keep_text or not self._first_content:
            *lines, self._unparsed = (self._unparsed + data).split(b"\n")
            for choice in (choice for event in _events(lines) for choice in event.get("choices") or []):
                self._read(choice, now)
        if progress := any(line and not line.startswith(b":") for line in data.splitlines()):
            self.last = now
        return progress

    def usage(self, wanted: int | None) -> dict[str, int]:
        """A stream can be cut short, or carry an error, under a status of 200."""
        events = _events(self._tail.splitlines())
        if error := next((event["error"] for event in events if event.get("error")), None):
            raise ValueError(f"the stream carried an error: {error}")
        # With log-probabilities the last choice may be longer than the tail.
        finished = any(choice.get("finish_reason") for event in events for choice in event.get("choices") or [])
        finished = finished or (len(events) == 1 and len(self._tail) > _TAIL_BYTES)
        usage: dict[str, int] = next((event["usage"] for event in reversed(events) if event.get("usage")), {})
        if not finished or any(type(usage.get(count)) is not int for count in ("prompt_tokens", "completion_tokens")):
            raise ValueError("the stream ended without a finish reason and token counts")
        if wanted and usage["completion_tokens"] != wanted:
            raise ValueError(f"asked for {wanted} tokens and got {usage['completion_tokens']}")
        return usage

    def _read(self, choice: dict[str, Any], now: float) -> None:
        delta = choice.get("delta") or {}
        if choice.get("text") or any(map(delta.get, _CONTENT)):
            self._first_content = self._first_content or now
        if "role" not in delta:
            self._first_token = self._first_token or now
        if self._keep_text and not choice.get("index"):
            self.text += delta.get("content") or ""


def _events(lines: list[bytes]) -> list[dict[str, Any]]:
    return [json.loads(line[5:]) for line in lines if line.startswith((b"data: {", b"data:{"))]
