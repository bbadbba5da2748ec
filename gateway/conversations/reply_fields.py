"""The fields of a stored reply. What a release has stored must open in every later one.

| Field | Holds |
| --- | --- |
| `version` | `1`. A field that an older release may ignore can be added to it. |
| `messages` | As JSON, what the request added to the history, and then the reply. |
| `carried` | The protocol's bytes for later turns, if it has any. |
| `record`, `model` | The turn as `turns.py` defines it, and the namespace of its model. |
| `sample` | Its `Sample`, apart from the record so that later turns need not read it. |
| `notes` | A line for each `Note` that was attached to it. |
| `document:NAME` | The protocol's JSON. |

A reply that has not finished has only its version and documents. One whose prompt was truncated
has no record. A large one may have an excerpt under the id `ID+excerpt`, with a version and some of
its documents.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

from gateway.chat.messages import Message, Part, Reasoning, Role, Text, ToolCall, ToolResult
from gateway.conversations.reply_stores import Fields
from gateway.errors import ApiError

VERSION, MESSAGES, CARRIED, RECORD, MODEL = "version", "messages", "carried", "record", "model"
SAMPLE, NOTES = "sample", "notes"
NEWEST_VERSION = 1

_KINDS: dict[str, type[Part]] = {
    "text": Text,
    "reasoning": Reasoning,
    "call": ToolCall,
    "result": ToolResult,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}

# A role, a name and parts. A part is the name of its kind, and its fields.
_decode = msgspec.json.Decoder(list[tuple[Role, str | None, list[tuple[str, Any]]]]).decode


def document_field(name: str) -> str:
    return f"document:{name}"


def check_version(fields: Fields) -> None:
    if int(fields.get(VERSION, 0)) > NEWEST_VERSION:
        raise ApiError(409, "newer_format", "A newer tokenwire stored this reply.")


def pack_messages(messages: Iterable[Message]) -> bytes:
    return msgspec.json.encode(
        [(m.role, m.name, [(_NAMES[type(part)], part) for part in m.parts]) for m in messages]
    )


def unpack_messages(data: bytes) -> list[Message]:
    return [
        Message(role, tuple(msgspec.convert(part, _KINDS[kind]) for kind, part in parts), name)
        for role, name, parts in _decode(data)
    ]
