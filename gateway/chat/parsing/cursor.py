"""The place up to which a reader has read a reply, and the few ways in which it reads on.

A token costs one search for a single letter while the reader waits in plain text or inside a
string. Where a delimiter could start, it costs one match of bounded length for each choice.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from gateway.chat.parsing.marks import CUT, ENDS
from gateway.chat.parsing.patterns import Choices, LetterSearch

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
"""A reader at work. It yields to wait for more text."""
Emit = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S").search


class Found(NamedTuple):
    """A delimiter that has been read."""

    label: str
    text: str
    captures: dict[str, str | None]
    """What stood for `{name}`, `{key}` and `{type}`."""


class MalformedError(Exception):
    """What the model wrote is not a call, or has stopped being one."""


class Cursor:
    """Takes marked text a piece at a time, and lets one reader pull from it."""

    __slots__ = ("_at", "_emit", "_fed", "_find", "_reading", "_record", "_text")

    def __init__(self, reader: Callable[[Cursor], Reading[object]]) -> None:
        self._text = ""
        self._at = 0
        self._fed = 0
        self._record: list[str] | None = None
        self._emit: Emit | None = None
        """Set while the reader passes text on, and waits for a letter that `_find` finds."""
        self._find: LetterSearch = _NOT_SPACE
        self._reading = reader(self)
        next(self._reading, None)

    def feed(self, text: str) -> None:
        """The last piece is `END` or `CUT`."""
        self._fed += len(text)
        if self._record is not None:
            self._record.append(text)
        if self._emit is not None and not self._find(text):  # Spares waking every generator.
            self._emit(text)
        else:
            self._text, self._at = self._text[self._at :] + text, 0
            next(self._reading, None)

    def is_passing_to(self, emit: Emit | None) -> bool:
        """Whether the reader waits in `read_to`, with this `emit`."""
        return emit is not None and emit == self._emit

    def pass_over(self, text: str) -> bool:
        """While it does: take `text` without emitting it, unless the reader would wake for it."""
        if self._find(text):
            return False
        self._fed += len(text)
        if self._record is not None:
            self._record.append(text)
        return True

    @property
    def position(self) -> int:
        """How many letters have been read."""
        return self._fed - len(self._text) + self._at

    def peek(self) -> Reading[str]:
        """The next letter, which stays unread."""
        while self._at == len(self._text):
            yield
        return self._text[self._at]

    def skip(self) -> None:
        """Read the letter that the last call has shown."""
        self._at += 1

    def unread(self, text: str) -> None:
        """Go back over `text`, which must be what was read last."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def read_to(self, find: LetterSearch, emit: Emit) -> Reading[str]:
        """Pass text on, up to the letter that `find` finds. Return that, and leave it unread."""
        while True:
            text, start = self._text, self._at
            letter = find(text, start)
            self._at = letter.start() if letter else len(text)
            if self._at > start:
                emit(text[start : self._at])
            if letter:
                return letter[0]
            self._emit, self._find = emit, find
            yield
            self._emit = None

    def gather_to(self, find: LetterSearch) -> Reading[str]:
        """The text up to the letter that `find` finds."""
        pieces: list[str] = []
        yield from self.read_to(find, pieces.append)
        return "".join(pieces)

    def space(self) -> Reading[str]:
        """The white space that comes next, if any."""
        return self.gather_to(_NOT_SPACE)

    def match(self, choices: Choices) -> Reading[Found | None]:
        """The choice that starts right here, if one does."""
        while not (cut := self._match_cut(choices)):
            if not choices.could_match(self._text, self._at, partial=True):
                break
            may_grow = not self._text.endswith(tuple(ENDS))
            for label, matcher in choices.matchers:
                if not (match := matcher(self._text, self._at, partial=may_grow)):
                    continue
                if match.partial:
                    break
                captures, start = match.groupdict(), self._at
                self._at = match.starts("end")[0] if "end" in captures else match.end()
                return Found(label, self._text[start : self._at], captures)
            else:
                break
            yield
        return cut

    def _match_cut(self, choices: Choices) -> Found | None:
        """The choice of which only the beginning was written, as a limit has ended the reply."""
        text, start, end = self._text, self._at, len(self._text) - 1
        if not text.endswith(CUT) or start == end:
            return None
        for (label, matcher), may_be_cut in zip(choices.matchers, choices.may_be_cut, strict=True):
            match = matcher(text, start, end, partial=True)
            if match and not match.partial:
                break
            if match and may_be_cut:
                self._at = end
                return Found(label, text[start:end], {})
        return None

    def read_until(self, choices: Choices, emit: Emit) -> Reading[Found | None]:
        """Pass text on, up to the first of `choices`. None means that the reply has ended."""
        while True:
            letter = yield from self.read_to(choices.find_first_letter, emit)
            if found := (yield from self.match(choices)):
                return found
            if letter in ENDS:
                return None
            self.skip()
            emit(letter)

    def start_recording(self, already_read: str) -> None:
        self._record = [already_read, self._text[self._at :]]

    def stop_recording(self) -> str:
        """All that has been read since the recording started."""
        recorded, self._record = "".join(self._record or ()), None
        return recorded[: len(recorded) - len(self._text) + self._at]
