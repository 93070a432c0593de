"""Agents' recorded conversations, in the forms of OpenAI, Anthropic or Codex's logs, as their growing requests."""

import json
from collections.abc import Iterator
from typing import Any

from autotune.measure.rows import LETTERS_A_TOKEN, Message, Row, Turn, letters_of

_LENGTH = "output_tokens"
"""The key under which an answer carries its recorded length, until it is sent."""
_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id")


class Transcripts:
    """The conversations of a file that has one message or event in each entry."""

    def __init__(self) -> None:
        self._sessions: dict[object, list[Any]] = {}

    def take(self, entry: Any) -> bool:
        """Keep the entry, if it is a message. Returns whether it was."""
        if not isinstance(entry, dict):
            return False
        message = next((m for m in (entry.get("message"), entry.get("payload"), entry) if _is_message(m)), None)
        if message is not None:
            # A subagent has a conversation of its own.
            session = str([entry.get(key) for key in ("sessionId", "session_id", "isSidechain", "agentId")])
            self._sessions.setdefault(session, []).append(message)
        return message is not None

    def rows(self) -> list[Row]:
        return list(filter(None, map(transcript_row, self._sessions.values())))


def is_event(entry: Any) -> bool:
    """Whether an entry is one of a log's other events, such as a summary, which no request holds."""
    return isinstance(entry, dict) and isinstance(entry.get("type"), str) and not entry.keys() & {"prompt", "messages"}


def is_transcript(messages: Any) -> bool:
    """Whether these are the messages of a whole conversation, which ends with an answer, and not of a request."""
    are_messages = isinstance(messages, list) and len(messages) > 1 and all(map(_is_message, messages))
    return are_messages and str(messages[-1].get("role")).lower() == "assistant"


def transcript_row(recorded: list[Any], body: dict[str, Any] | None = None) -> Row | None:
    """A conversation's requests. Each answer stands for one that holds all before it, and gives its length."""
    turns, new, answers = list[Turn](), list[Message](), list[Message]()
    for message in _merged(recorded):
        if message["role"] != "assistant":
            new.append(message)
        elif any(each["role"] != "system" for each in new):
            length = message.pop(_LENGTH, 0) or letters_of([message]) // LETTERS_A_TOKEN
            turns.append(Turn(messages=(*answers, *new), max_tokens=max(length, 1)))
            new, answers = [], [message]
    if not turns:
        return None
    first, *later = turns
    return Row(body=(body or {}) | {"messages": list(first.messages)}, max_tokens=first.max_tokens, later_turns=later)


def _is_message(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    has_role = isinstance(entry.get("role"), str) and entry.keys() & {"content", "tool_calls"}
    return bool(has_role) or entry.get("type") in ("function_call", "function_call_output")


def _merged(recorded: list[Any]) -> Iterator[Message]:
    """The messages in OpenAI's form. The parts of one answer, which a log keeps as several events, become one."""
    parts: list[Message] = []
    for message in (*(each for entry in recorded for each in _in_openai_form(entry)), None):
        if parts and (message is None or message["role"] != "assistant"):
            calls = [call for part in parts for call in part.get("tool_calls") or ()]
            answer = {"role": "assistant", "content": "".join(_text(part.get("content")) for part in parts)}
            yield answer | ({"tool_calls": calls} if calls else {}) | {_LENGTH: max(p.get(_LENGTH, 0) for p in parts)}
            parts = []
        if message and message["role"] == "assistant":
            parts.append(message)
        elif message:
            yield {name: message[name] for name in _FIELDS if name in message}


def _in_openai_form(entry: dict[str, Any]) -> Iterator[Message]:
    role = str(entry.get("role", "")).lower().replace("developer", "system")
    content, usage = entry.get("content"), entry.get("usage")
    blocks = [b for b in content if isinstance(b, dict)] if isinstance(content, list) else [entry] * (not role)
    for block in blocks:
        if block.get("type") in ("tool_result", "function_call_output"):
            call = str(block.get("tool_use_id") or block.get("call_id"))
            yield {"role": "tool", "tool_call_id": call, "content": _text(block.get("content") or block.get("output"))}
    calls = [_tool_call(block) for block in blocks if block.get("type") in ("tool_use", "function_call")]
    if calls or role == "assistant":
        length = usage.get("output_tokens") or usage.get("completion_tokens") if isinstance(usage, dict) else 0
        calls += entry.get("tool_calls") or ()
        yield {
            "role": "assistant",
            "content": content,
            "tool_calls": calls,
            _LENGTH: length if type(length) is int else 0,
        }
    elif (role and (text := _text(content))) or role == "tool":
        yield entry | {"role": role, "content": text}


def _tool_call(block: dict[str, Any]) -> dict[str, Any]:
    arguments = block.get("arguments") or json.dumps(block.get("input") or {})
    function = {"name": str(block.get("name")), "arguments": arguments}
    return {"id": str(block.get("call_id") or block.get("id")), "type": "function", "function": function}


def _text(content: Any) -> str:
    """The text of a message. Reasoning and images are left out."""
    if isinstance(content, list):
        return "".join(_text(part.get("text") if isinstance(part, dict) else part) for part in content)
    return "" if content is None else content if isinstance(content, str) else json.dumps(content)
