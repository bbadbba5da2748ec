"""Reads a whole reply as a family lays it out: reasoning, text and calls, with markup between.

Any delimiter may come at a boundary: at the start, or after another delimiter. In the middle of
a text only those count that stand out from prose.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from gateway.chat.families import Family, Span
from gateway.chat.parsing.calls import CALL_LABELS, CallReader, CallSyntax
from gateway.chat.parsing.cursor import Cursor, Found, Reading
from gateway.chat.parsing.marks import ENDS, Marks, has_mark
from gateway.chat.parsing.parts import Parts
from gateway.chat.parsing.patterns import Choices, Pattern, even_if_cut, patterns_of
from gateway.chat.parsing.rehearsal import Rehearsal
from gateway.chat.parsing.shapes import Shape

Place = Literal["boundary", "thought", "text", "mid-thought"]
"""Where the prompt leaves the reply. The last two are in a message that the model goes on with."""


class Layout:
    """The choices that a reader has in one family's replies."""

    def __init__(
        self, family: Family, marks: Marks, *, with_calls: bool, is_strict: bool, is_typed: bool
    ) -> None:
        """A grammar shapes the calls if it `is_strict`, and the text if it `is_typed`."""
        thought_opens, thought_closes = _sides(family.reasoning, marks)
        text_opens, text_closes = _sides(family.text, marks)
        next_message = [p for p in patterns_of(family.next_message, marks) if p.source]
        message_ends = [*text_closes, *next_message]
        self.has_messages = bool(next_message)
        self.is_strict = is_strict
        self.calls = None
        if family.calls and with_calls:
            self.calls = CallSyntax(family.calls, marks, message_ends, is_strict=is_strict)
        openings = self.calls.openings if self.calls else {}
        openings_in_text = {
            label: _standing_out(patterns)
            for label, patterns in openings.items()
            if label != "bare"
        }
        if openings:  # These start as prose does. A plain letter is too common to stop at.
            openings_in_text["unopened"] = [
                p.after_newline() if p.first_letter.isalpha() else p
                for p in openings["unopened"]
                if p.first_letter
            ]

        # In a family with messages a header stands at each boundary, however it starts.
        as_header = even_if_cut if next_message else _cut_after_marker
        headers = {
            "thought": as_header(thought_opens),
            "text": as_header(text_opens),
            "end": _cut_after_marker([*thought_closes, *message_ends]),
        }
        self.at_boundary = Choices(**openings, **headers)
        self.headers = Choices(**headers)
        self.shares_headers = bool(next_message and family.calls and family.calls.syntax == "json")
        """Whether the header of a call could also be that of a text or a thought."""
        anywhere = family.thinks_anywhere and not is_typed
        self.in_text = Choices(
            **({} if is_typed else openings_in_text),
            thought=_in_text(thought_opens if anywhere else []),
            text=_in_text(text_opens),
            end=_in_text([*(thought_closes if anywhere else []), *message_ends]),
        )
        self.thought_open = Choices(thought=thought_opens)
        thought_closes = _cut_after_marker(thought_closes)
        own_messages = openings.get("call", []) if next_message else []
        other_parts = _standing_out([*text_opens, *next_message, *own_messages])
        self.end_of_thought = Choices(close=thought_closes, other_part=other_parts)
        self.in_thought = Choices(close=thought_closes, other_part=other_parts, **openings_in_text)


@dataclass(frozen=True, slots=True)
class LayoutReader:
    """Reads the replies to one request."""

    layout: Layout
    tools: Mapping[str, Shape]
    place: Place

    def read(self, parts: Parts, cursor: Cursor) -> Reading[None]:
        if self.place in ("thought", "mid-thought"):
            yield from self._thought(parts, cursor, is_new=self.place == "thought")
        yield from self._text_and_calls(parts, cursor, is_at_boundary=self.place != "text")

    def _text_and_calls(
        self, parts: Parts, cursor: Cursor, *, is_at_boundary: bool = False, may_think: bool = True
    ) -> Reading[None]:
        layout = self.layout
        calls = layout.calls and CallReader(layout.calls, self.tools, parts, cursor)
        while True:
            found: Found | None = None
            if is_at_boundary:
                parts.text((yield from cursor.space()))
                found = yield from cursor.match(layout.at_boundary)
            found = found or (yield from cursor.read_until(layout.in_text, parts.text))
            if found is None:
                return
            if layout.shares_headers and found.label == "call":
                found = yield from self._call_or_message(found, cursor)
            is_at_boundary = not (found.label == "text" and layout.has_messages)
            if calls and found.label in CALL_LABELS:
                is_at_boundary = yield from calls.read(found)
            elif found.label in ("text", "end"):
                parts.delimiter()
            elif found.label == "thought" and may_think:
                yield from self._thought(parts, cursor, is_new=True)
            else:
                parts.text(found.text)
                is_at_boundary = False

    def _call_or_message(self, header: Found, cursor: Cursor) -> Reading[Found]:
        """Models also address a text or a thought to `user` or `assistant`, which are no tools."""
        if header.captures["name"] in self.tools:
            return header
        space = yield from cursor.space()
        letter = yield from cursor.peek()
        cursor.unread(space)
        if letter in "{" + ENDS:
            return header
        cursor.unread(header.text)
        found = yield from cursor.match(self.layout.headers)
        return found or (yield from cursor.match(self.layout.at_boundary)) or header

    def _thought(self, parts: Parts, cursor: Cursor, *, is_new: bool) -> Reading[None]:
        layout = self.layout
        parts.is_thinking = True
        if is_new:
            parts.delimiter()
            yield from cursor.space()
            yield from cursor.match(layout.thought_open)  # Models repeat the one in the prompt.
        found = yield from cursor.read_until(layout.in_thought, parts.reasoning)
        if found and found.label not in ("close", "other_part"):
            cursor.unread(found.text)
            rehearsal = Rehearsal(parts, partial(self._text_and_calls, may_think=False))
            rehearsal.is_at_line_start, parts.is_in_call = parts.is_at_line_start, True
            while found := (yield from cursor.read_until(layout.end_of_thought, rehearsal.feed)):
                # A grammar leaves no call unfinished, so inside one this is part of a value.
                if not (layout.is_strict and rehearsal.is_in_call):
                    break
                rehearsal.feed(found.text)
            if found:
                rehearsal.end_with_thought()
            else:
                rehearsal.end_with_reply((yield from cursor.peek()))
        if found and found.label == "other_part":
            cursor.unread(found.text)
        parts.delimiter()
        parts.is_thinking = parts.is_in_call = False


def _sides(span: Span | None, marks: Marks) -> tuple[list[Pattern], list[Pattern]]:
    if span is None:
        return [], []
    opens, closes = patterns_of(span.open, marks), patterns_of(span.close, marks)
    return [p for p in opens if p.source], [p for p in closes if p.source]


def _standing_out(patterns: list[Pattern]) -> list[Pattern]:
    return [pattern for pattern in patterns if pattern.stands_out]


def _cut_after_marker(patterns: list[Pattern]) -> list[Pattern]:
    """What follows a marker is markup, also if a limit cuts it. A lone `<` may well be text."""
    return [even_if_cut([p])[0] if has_mark(p.first_letter) else p for p in patterns]


def _in_text(patterns: list[Pattern]) -> list[Pattern]:
    return _cut_after_marker(_standing_out(patterns))
