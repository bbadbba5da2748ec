"""The digests by which messages are matched. Records hold them, so none may ever change.

Messages are compared by what they say. Clients serialize arguments anew, trim content, add fields,
rename calls and drop reasoning, and none of that makes it another reply.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from gateway.chat.messages import ChatInput, MalformedJson, Message, ToolCall

MARK_BYTES = 8
NO_MARK = bytes(MARK_BYTES)
TOP_PARTS = ("tools", "chat_template_kwargs", "reasoning_effort", "adapter")


def first_key(chat: ChatInput, adapter: str | None) -> bytes:
    """The digest of what a template writes once, at the top. A change to it starts a new tree."""
    return _digest(b"", _canonical(_top_parts(chat, adapter)))


def top_marks(chat: ChatInput, adapter: str | None) -> bytes:
    """A digest for each of `TOP_PARTS`, which tells which of them made a `first_key` differ."""
    parts = _top_parts(chat, adapter)
    return b"".join(_digest(b"", _canonical(part))[:MARK_BYTES] for part in parts)


def stop_mark(stop: str) -> tuple[int, bytes]:
    """A stop string's length and digest."""
    return len(stop), _digest(b"", stop)[:MARK_BYTES]


def keys_of(key: bytes, messages: Iterable[Message]) -> list[bytes]:
    """The digest of the messages so far: before any, and after each."""
    keys = [key]
    for message in messages:
        text, label = message.text, f"{message.role} {message.name!r}"
        if message.role == "assistant":
            calls = list(map(_what_is_called, message.tool_calls))
            text, label = text.strip(), _canonical(calls)
        keys.append(_digest(keys[-1], f"{len(label)} {label}{text}"))
    return keys


def thought_of(reply: Message) -> bytes:
    """The digest of its reasoning, or nothing if it has none."""
    reasoning = reply.reasoning.strip()
    return _digest(b"", reasoning) if reasoning else b""


def details_of(reply: Message) -> list[bytes]:
    """Digests of a reply's reasoning and call ids, which tell apart replies that say the same."""
    call_ids = [_digest(b"", call.id) for call in reply.tool_calls if call.id]
    return [thought, *call_ids] if (thought := thought_of(reply)) else call_ids


def marks_of(messages: Iterable[Message]) -> list[bytes]:
    """For each message, a digest of what a client may leave out but must not change.

    That is a reply's reasoning, or which call a result answers. A call is named by its place, so
    that its id may be renamed.
    """
    marks = []
    places: dict[str, str] = {}
    for number, message in enumerate(messages):
        mark = b""
        if message.role == "assistant":
            mark = thought_of(message)
            for order, call in enumerate(message.tool_calls):
                if call.id:
                    places[call.id] = f"{number} {order}"
        elif places and (call_id := message.answered_call_id):
            mark = _digest(b"", places.get(call_id, "no call"))
        marks.append(mark[:MARK_BYTES] or NO_MARK)
    return marks


def _top_parts(chat: ChatInput, adapter: str | None) -> list[Any]:
    tools = [tool.definition for tool in chat.tools]
    return [tools, chat.template_variables, chat.reasoning_effort, adapter]


def _what_is_called(call: ToolCall) -> tuple[Any, ...]:
    """Malformed arguments are compared by their text, and equal no valid ones."""
    arguments = call.parsed_arguments()
    if isinstance(arguments, MalformedJson):
        return call.name, None, arguments.text.strip()
    return call.name, arguments


def _digest(key: bytes, text: str) -> bytes:
    return sha256(key + text.encode()).digest()[:16]


def _canonical(value: Any) -> str:
    return json.dumps(_whole_floats_as_integers(value), sort_keys=True)


def _whole_floats_as_integers(value: Any) -> Any:
    """JavaScript writes 1.0 back as 1."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {key: _whole_floats_as_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_whole_floats_as_integers, value))
    return value
