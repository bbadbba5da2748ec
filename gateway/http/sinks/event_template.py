"""The short way to the socket for the usual event: one id and its text.

Where two such events differ only in those two values, the encoder is asked for one with a mark in
place of each, and the rest are that one filled in. So an event's shape is still written only once.
"""

from __future__ import annotations

from typing import Any, cast

from msgspec import Raw

from gateway.generation.job import Update
from gateway.http.chunk_writer import ChunkWriter
from gateway.serving.encoding import ReplyEncoder
from gateway.serving.json_text import to_json

# JSON escapes control characters, so nothing else in an event can be taken for these.
_ID: Any = Raw(b"\x00")
_TEXT: Any = Raw(b"\x01")


class _Blocked:
    """Stands in for a writer that never has room."""

    is_full = True


class EventTemplate:
    """One choice's event as bytes, with gaps for an id and its text. It is a `TokenFastPath`."""

    __slots__ = ("_id_is_first", "_needs_text", "_template", "_writer")

    def __init__(self, encoder: ReplyEncoder, index: int, writer: ChunkWriter) -> None:
        event = encoder.event(Update(index, [_ID], _TEXT)).replace(b"%", b"%%")
        id_at, text_at = event.find(_ID), event.find(_TEXT)
        left_out = b"%.0a" * (id_at < 0) + b"%.0a" * (text_at < 0)  # Takes a value, writes nothing.
        self._template = left_out + event.replace(_ID, b"%d").replace(_TEXT, b"%b")
        self._id_is_first = id_at < text_at
        self._needs_text = not encoder.event(Update(index, [_ID], ""))
        self._writer = writer

    def block(self) -> None:
        """Refuse every id from now on, as the sink is sending something else."""
        self._writer = cast(ChunkWriter, _Blocked)

    def send(self, token_id: int, text: str) -> bool:
        writer = self._writer
        if writer.is_full:
            return False
        if text or not self._needs_text:
            quoted = to_json(text)
            values = (token_id, quoted) if self._id_is_first else (quoted, token_id)
            writer.send_chunk(self._template % values)
        return True
