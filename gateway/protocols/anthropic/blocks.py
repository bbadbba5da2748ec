"""The parts of a reply as Anthropic's content blocks.

A thinking block's signature proves nothing. It holds the reasoning that the block does not show.
"""

from __future__ import annotations

from io import StringIO
from typing import Any, Literal

from msgspec import Raw
from msgspec.structs import replace

from gateway.chat.events import PartKind, PartStart
from gateway.chat.messages import Message, Part, Reasoning, Text, ToolCall
from gateway.protocols.encoded_reasoning import encode_reasoning
from gateway.serving.json_text import to_json
from gateway.serving.long_values import LongValues

Display = Literal["shown", "omitted", "left out"]
"""What the client gets of reasoning: its text, a block with only a signature, or no block."""

_DELTAS: dict[PartKind, bytes] = {
    "text": b'"text_delta","text"',
    "reasoning": b'"thinking_delta","thinking"',
    "call": b'"input_json_delta","partial_json"',
}
_DELTA_START = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'


def sse(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **fields}))


class StreamedBlock:
    """Writes the events of one block."""

    __slots__ = ("_delta", "_index", "_kind", "hidden")

    def __init__(self, kind: PartKind, index: int, display: Display) -> None:
        self._kind, self._index = kind, index
        self._delta = _DELTA_START % index + b'"delta":{"type":%b:%%b}%%b}\n\n' % _DELTAS[kind]
        self.hidden = StringIO() if kind == "reasoning" and display == "omitted" else None
        """Reasoning that only the signature will hold."""

    def start(self, start: PartStart) -> bytes:
        block: dict[str, Any] = {"type": "text", "text": ""}
        if start.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif start.kind == "call":
            block = {"type": "tool_use", "id": start.call_id, "name": start.name, "input": {}}
        return sse("content_block_start", index=self._index, content_block=block)

    def delta(self, text: str, more_fields: bytes = b"") -> bytes:
        return self._delta % (to_json(text), more_fields)

    def stop(self) -> bytes:
        last = b""
        if self._kind == "reasoning":
            signed = encode_reasoning(self.hidden.getvalue() if self.hidden else "")
            delta = {"type": "signature_delta", "signature": signed}
            last = sse("content_block_delta", index=self._index, delta=delta)
        return last + sse("content_block_stop", index=self._index)


def whole_blocks(message: Message, display: Display, long_values: LongValues) -> Any:
    """The `content` of a collected reply."""
    parts = [
        part
        for part in message.parts
        if isinstance(part, ToolCall)
        or (part.text and (isinstance(part, Text) or display != "left out"))
    ]
    return long_values.list((_whole(part, display, long_values) for part in parts), len(parts), 8)


def _whole(part: Part, display: Display, long_values: LongValues) -> dict[str, Any]:
    if isinstance(part, ToolCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": _input(part)}
    if not isinstance(part, Reasoning):
        return {"type": "text", "text": long_values.joined(part.text, "")}
    shown, hidden = (part.text, "") if display == "shown" else ("", part.text)
    return {
        "type": "thinking",
        "thinking": long_values.joined(shown, ""),
        "signature": long_values.joined(encode_reasoning(hidden), ""),
    }


def _input(call: ToolCall) -> Any:
    """The model's own JSON, so that its numbers keep their digits."""
    if not _has_object(call):
        return {"arguments": call.arguments}
    return Raw(str(call.arguments).strip().encode() or b"{}")


def as_sent_back(reply: Message) -> Message:
    """A collected reply as its client gets it, where `input` can only be an object."""
    parts = (
        replace(part, arguments=_input(part))
        if isinstance(part, ToolCall) and not _has_object(part)
        else part
        for part in reply.parts
    )
    return replace(reply, parts=tuple(parts))


def _has_object(call: ToolCall) -> bool:
    return isinstance(call.parsed_arguments(), dict)
