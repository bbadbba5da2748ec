"""Turns what a reader finds into part events. The rules that every syntax shares are here.

* White space that touches a delimiter is dropped, and all other text is given exactly.
* Text that goes on after a delimiter is set off from the text before it by white space.
* A stop string matches only the text that the client gets as content.
* A streamed call is announced at once, and stays a call. A collected one waits until it is whole.
"""

from __future__ import annotations

import secrets
import string
from typing import Protocol

from detok.stops import StopMatcher
from gateway.chat.events import EventWriter, PartKind, PartStart
from gateway.chat.parsing.base import TextOptions
from gateway.chat.parsing.cursor import Emit


class Parts(Protocol):
    """What a reader writes to. Text and reasoning are marked text, and arguments are JSON text."""

    is_thinking: bool
    is_in_call: bool
    """Or in what may turn out to be one."""

    @property
    def is_at_line_start(self) -> bool: ...

    def text(self, text: str) -> None: ...

    def reasoning(self, text: str) -> None: ...

    def delimiter(self) -> None:
        """Markup has been read, which is part of neither."""

    def start_call(self, name: str, *, is_certain: bool = True) -> None: ...

    def arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...

    def give_up_call(self, written: str) -> bool:
        """`written` was cut or malformed, or was no call at all. True if it stays a call."""


class PartWriter:
    """The `Parts` of a reply that a client gets."""

    def __init__(
        self,
        options: TextOptions,
        shown_marks: dict[int, str],
        *,
        stops: list[str],
        max_calls: int | None,
        holds_space: bool,
    ) -> None:
        """`holds_space` says that a delimiter may follow text, so white space must wait for it."""
        self.events = EventWriter()
        self.is_thinking = False
        self.is_in_call = False
        self.has_called = self.has_whole_call = False
        self.may_stop = True
        self.stopped: str | None = None
        self._options = options
        self._shown_marks = shown_marks
        self._stops = StopMatcher(stops) if stops else None
        self._calls_left = max_calls
        self._holds_space = holds_space
        self._kinds_said: set[PartKind] = set()
        self._space: list[str] = []
        self._space_before_delimiter: str | None = None
        """Set from a delimiter until the next text."""
        self._waiting_call: list[str] | None = None
        """The name, and then the arguments so far, of a call that is not announced."""

    @property
    def is_at_line_start(self) -> bool:
        is_first = "text" not in self._kinds_said or self._space_before_delimiter is not None
        return is_first or "\n" in "".join(self._space[-8:])

    def direct_entry(self) -> Emit | None:
        """The method that would now just add its text to the open part, and change nothing else.

        That holds for a text with no mark and no white space at its end.
        """
        kind = self.events.open_kind
        if kind is None or self._options.stop:
            return None
        if kind == "call":
            return self.arguments if self._waiting_call is None else None
        if self._space or self._space_before_delimiter is not None:
            return None
        return self.text if kind == "text" else self.reasoning

    def text(self, text: str) -> None:
        if text := self._trim("text", text, self._holds_space):
            self._add_content(text)

    def reasoning(self, text: str) -> None:
        if (text := self._trim("reasoning", text, True)) and self.stopped is None:
            self.events.add("reasoning", text)

    def delimiter(self) -> None:
        self._flush_stops()
        if self._space_before_delimiter is None:
            self._space_before_delimiter = "".join(self._space)
        self._space = []

    def start_call(self, name: str, *, is_certain: bool = True) -> None:
        self.is_in_call = True
        if is_certain and self._options.is_streamed and self._calls_left != 0:
            self._announce(name)
        else:
            self._waiting_call = [name]

    def arguments(self, text: str) -> None:
        if self._waiting_call is not None:
            self._waiting_call.append(text)
        elif text and self.stopped is None:
            self.events.add("call", text)

    def end_call(self) -> None:
        waiting = self._waiting_call
        self._waiting_call = None
        if waiting and self._calls_left != 0:
            self._announce(waiting[0])
            self.arguments("".join(waiting[1:]))
        self.has_whole_call = self.has_called
        self._leave_call(is_whole=True)

    def give_up_call(self, written: str) -> bool:
        stays = self.is_in_call and (self._waiting_call is None or self._calls_left == 0)
        if stays:
            self._leave_call(is_whole=False)
        else:
            self._waiting_call, self.is_in_call = None, False
            self.text(written)
        return stays

    def finish(self) -> None:
        if self._space and self._space_before_delimiter is None and not self.is_thinking:
            self._add_content("".join(self._space))
        self._flush_stops()
        self.events.end(is_whole=False)

    def _leave_call(self, *, is_whole: bool) -> None:
        self._waiting_call, self.is_in_call = None, False
        self.delimiter()
        self.events.end(is_whole=is_whole)

    def _announce(self, name: str) -> None:
        self.delimiter()
        if self.stopped is None:
            self.events.start(PartStart("call", new_call_id(), name))
            self.has_called = True
        if self._calls_left is not None:
            self._calls_left -= 1

    def _trim(self, kind: PartKind, text: str, holds_space: bool) -> str:
        """What can be given now."""
        if not text.isascii():
            text = text.translate(self._shown_marks)
        body = text.rstrip()
        if not body:
            is_free = kind in self._kinds_said and self._space_before_delimiter is None
            if is_free and not holds_space:
                return text
            if text:
                self._space.append(text)
            return ""
        if not holds_space:
            body = text
        trailing = text[len(body) :]
        if self._space:
            body, self._space = "".join([*self._space, body]), []
        if trailing:
            self._space.append(trailing)
        if (before := self._space_before_delimiter) is not None:
            words, self._space_before_delimiter = body.lstrip(), None
            gap = before or body[: -len(words)] or "\n"
            body = gap + words if kind in self._kinds_said else words
        self._kinds_said.add(kind)
        return body

    def _add_content(self, text: str) -> None:
        if self._stops is not None:
            if self.stopped is not None:
                return
            text = self._stops.feed(text, self.may_stop)
            self.stopped = self._stops.matched
            if self.stopped is not None and self._options.include_stop:
                text += self.stopped
        if text:
            self.events.add("text", text)

    def _flush_stops(self) -> None:
        if self._stops is not None and (held := self._stops.flush()):
            self.events.add("text", held)


def new_call_id() -> str:
    """Mistral's template takes nine letters and digits, and no other id."""
    letters = string.ascii_letters + string.digits
    return "".join([letters[byte % len(letters)] for byte in secrets.token_bytes(9)])
