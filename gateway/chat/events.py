"""A reply as it streams: each part starts, grows and ends, and only then does the next one start.

Parsers write these events, and protocols and the recorder of conversations read them. A collected
reply is the same events, folded into a message.
"""

from __future__ import annotations

from collections.abc import Iterable
from io import StringIO
from typing import Literal

import msgspec

from gateway.chat.messages import Message, Part, Reasoning, Text, ToolCall

PartKind = Literal["text", "reasoning", "call"]

_LONGEST_GROWTH = 256
"""A parser may let go of much text at once, and a fast path does not check an event's size."""


class PartStart(msgspec.Struct, gc=False):
    """A new part. A call has its id and name from the start, and its arguments follow."""

    kind: PartKind
    call_id: str = ""
    name: str = ""


class PartDelta(msgspec.Struct, gc=False):
    """More of the open part: of its text, or of a call's arguments."""

    kind: PartKind
    text: str


class PartEnd(msgspec.Struct, gc=False):
    """The open part has ended."""

    kind: PartKind
    is_cut: bool = False
    """It is a call that was cut or malformed, which no client should run."""


PartEvent = PartStart | PartDelta | PartEnd


class EventWriter:
    """Takes what a parser finds, and adds the starts and ends that belong around it.

    All that a part gains between two calls of `take` is one delta.
    """

    __slots__ = ("_events", "_texts", "open_kind")

    def __init__(self) -> None:
        self._events: list[PartEvent] = []
        self._texts: list[str] = []
        """What the open part has gained since the last of `_events`."""
        self.open_kind: PartKind | None = None

    def add(self, kind: PartKind, text: str) -> None:
        """Grow the open part if it is of this kind, and else start one."""
        if kind != self.open_kind:
            self.start(PartStart(kind))
        self._texts.append(text)

    def start(self, start: PartStart) -> None:
        self.end()
        self._events.append(start)
        self.open_kind = start.kind

    def end(self, *, is_whole: bool = True) -> None:
        """End the open part, if there is one."""
        if (kind := self.open_kind) is not None:
            self._add_delta()
            self._events.append(PartEnd(kind, kind == "call" and not is_whole))
            self.open_kind = None

    def take(self) -> list[PartEvent]:
        """The events since the last call."""
        self._add_delta()
        events, self._events = self._events, []
        return events

    def take_growth(self) -> str:
        """In place of `take`, if that would give one short delta: its text. Else nothing."""
        if self._events or len(text := "".join(self._texts)) > _LONGEST_GROWTH:
            return ""
        self._texts.clear()
        return text

    def _add_delta(self) -> None:
        if self._texts and self.open_kind:
            self._events.append(PartDelta(self.open_kind, "".join(self._texts)))
            self._texts.clear()


class MessageBuilder:
    """Folds a reply's events into the message that they spell, with no object kept for a token."""

    __slots__ = ("_parts", "_start", "_text")

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._start = PartStart("text")
        self._text = StringIO()

    def add(self, events: Iterable[PartEvent]) -> None:
        for event in events:
            if isinstance(event, PartDelta):
                self._text.write(event.text)
            elif isinstance(event, PartStart):
                self._start, self._text = event, StringIO()
            else:
                self._parts.append(_whole_part(self._start, self._text.getvalue()))

    def grow(self, text: str) -> None:
        """As `add` does for one delta."""
        self._text.write(text)

    def message(self) -> Message:
        """The parts that have ended."""
        return Message("assistant", tuple(self._parts))


def _whole_part(start: PartStart, text: str) -> Part:
    if start.kind == "call":
        return ToolCall(start.call_id, start.name, text)
    return Reasoning(text) if start.kind == "reasoning" else Text(text)
