"""The short way to the socket for the usual event: one id and its text.

Where two such events differ only in a few values, the encoder is asked for one with a gap in
place of each, and the rest are that one filled in. So an event's shape is still written only once.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from itertools import repeat
from operator import itemgetter
from typing import Any, cast

from gateway.engines.base import TokenInfo
from gateway.generation.job import Update
from gateway.http.chunk_writer import ChunkWriter
from gateway.serving.encoding import Answer, ReplyEncoder
from gateway.serving.json_text import to_json
from gateway.serving.open_part import ID_GAP, NUMBER_GAP, TEXT_GAP
from gateway.serving.parsed_reply import GrowingPart, ParsedReply

_GAPS = b"".join((ID_GAP, NUMBER_GAP, TEXT_GAP))
_find_gaps = re.compile(b"[%b]" % _GAPS).findall
_NO_NUMBERS = repeat(0)
_MOST_UNSETTLED = 3 * 256
"""Then one id takes the slow path, on which the recorder packs what it has been given."""


class _Blocked:
    """Stands in for a writer that never has room."""

    is_full = True


def _as_format(event: bytes) -> bytes:
    event = event.replace(b"%", b"%%").replace(TEXT_GAP, b"%b")
    return event.replace(ID_GAP, b"%d").replace(NUMBER_GAP, b"%d")


class EventTemplate:
    """The `TokenFastPath` of a choice whose events depend only on an id and its text."""

    __slots__ = ("_id_is_first", "_needs_text", "_template", "writer")

    def __init__(self, encoder: ReplyEncoder, index: int, writer: ChunkWriter) -> None:
        event = encoder.event(Update(index, [ID_GAP], TEXT_GAP))
        id_at, text_at = event.find(ID_GAP), event.find(TEXT_GAP)
        left_out = b"%.0a" * (id_at < 0) + b"%.0a" * (text_at < 0)  # Takes a value, writes nothing.
        self._template = left_out + _as_format(event)
        self._id_is_first = id_at < text_at
        self._needs_text = not encoder.event(Update(index, [ID_GAP], ""))
        self.writer = writer

    def send(self, token_id: int, text: str, infos: list[TokenInfo] | None) -> bool:
        writer = self.writer
        if writer.is_full:
            return False
        if text or not self._needs_text:
            quoted = to_json(text)
            values = (token_id, quoted) if self._id_is_first else (quoted, token_id)
            writer.send_chunk(self._template % values)
        return True


class PartTemplate:
    """The `TokenFastPath` of a chat's open part. It also parses, records and numbers.

    It holds its own copy of what `send` needs, as each object that a token touches is a cache miss.
    """

    __slots__ = (
        "_keep",
        "_numbers",
        "_parser",
        "_pick",
        "_record",
        "_shows_ids",
        "_template",
        "part",
        "writer",
    )

    def __init__(self, part: GrowingPart, writer: ChunkWriter) -> None:
        encoded = part.encoded
        self._template = _as_format(encoded.event)
        self._pick = _picker(b"".join(_find_gaps(encoded.event)))
        self._shows_ids = ID_GAP in encoded.event
        self._numbers = encoded.numbers or _NO_NUMBERS
        self._keep = encoded.keep
        self._parser = part.parser
        self._record = part.record.unsettled if part.record else None
        self.part = part
        self.writer = writer

    def send(self, token_id: int, text: str, infos: list[TokenInfo] | None) -> bool:
        writer, parser, record = self.writer, self._parser, self._record
        if writer.is_full or (record is not None and (not infos or len(record) > _MOST_UNSETTLED)):
            return False
        if parser is not None and not (text := parser.grow(token_id)):
            return False
        if record is not None and infos:
            record += token_id, infos[0].logprob, text
        if text or self._shows_ids:
            if self._keep is not None:
                self._keep(text)
            values = self._pick((token_id, next(self._numbers), to_json(text)))
            writer.send_chunk(self._template % values)
        return True


@cache
def _picker(gaps: bytes) -> Callable[[tuple[int, int, bytes]], Any]:
    """From an id, a number and a text, it picks the values for these gaps."""
    return itemgetter(*map(_GAPS.index, gaps))


class FastPaths:
    """Makes and keeps the fast path of each choice of one reply."""

    __slots__ = ("_chat", "_encoder", "_is_plain", "_templates", "_writer")

    def __init__(self, answer: Answer, writer: ChunkWriter) -> None:
        job, encoder = answer.job, answer.encoder
        has_logprobs = job.requests[0].sampling.logprobs is not None
        self._is_plain = encoder.has_fast_path and not (job.stop or has_logprobs)
        self._chat = encoder if isinstance(encoder, ParsedReply) and not job.stop else None
        self._encoder = encoder
        self._templates: dict[int, EventTemplate | PartTemplate] = {}
        self._writer = writer

    def of_choice(self, index: int) -> EventTemplate | PartTemplate | None:
        """For the ids after the update that the encoder has just had."""
        template = self._templates.get(index)
        if self._is_plain:
            template = template or EventTemplate(self._encoder, index, self._writer)
        elif self._chat is None or (part := self._chat.growing_part(index)) is None:
            return None
        elif not (isinstance(template, PartTemplate) and template.part is part):
            template = PartTemplate(part, self._writer)
        self._templates[index] = template
        return template

    def block(self) -> None:
        """Those made so far refuse every id from now on, as the sink is sending something else."""
        while self._templates:
            self._templates.popitem()[1].writer = cast(ChunkWriter, _Blocked)
