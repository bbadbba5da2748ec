"""Calls inside a thought. Those that end the reply are calls, and any others are reasoning."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from io import StringIO

from gateway.chat.parsing.cursor import Cursor, Reading
from gateway.chat.parsing.parts import Parts


class Rehearsal:
    """The `Parts` of a second reader, which takes the rest of a thought for text and calls.

    It holds back each run of calls, and gives it as reasoning when the thought goes on after it.
    """

    is_thinking = True

    def __init__(self, parts: Parts, read: Callable[[Parts, Cursor], Reading[None]]) -> None:
        self.is_at_line_start = True
        self.is_in_call = False
        self._parts = parts
        self._written = StringIO(newline="")
        self._given = 0
        """How many letters of `_written` have been given as reasoning."""
        self._calls: list[list[str]] = []
        """The name of each call that is held back, and then the pieces of its arguments."""
        self._cursor = Cursor(partial(read, self))

    def feed(self, text: str) -> None:
        self._written.write(text)
        self._cursor.feed(text)

    def end_with_reply(self, end: str) -> None:
        self._cursor.feed(end)
        if not self._calls:
            self.end_with_thought()
        for name, *arguments in self._calls:
            self._parts.start_call(name)
            self._parts.arguments("".join(arguments))
            self._parts.end_call()

    def end_with_thought(self) -> None:
        self._give_reasoning(self._written.tell())

    def text(self, text: str) -> None:
        if text.strip():
            self._give_reasoning(self._cursor.position)
        if text:
            self.is_at_line_start = text.rstrip(" \t").endswith("\n")

    reasoning = text

    def delimiter(self) -> None:
        self.is_at_line_start = True

    def start_call(self, name: str, *, is_certain: bool = True) -> None:
        self.is_in_call = True
        self._calls.append([name])

    def arguments(self, text: str) -> None:
        self._calls[-1].append(text)

    def end_call(self) -> None:
        self.is_in_call, self.is_at_line_start = False, True

    def give_up_call(self, written: str) -> bool:
        self.is_in_call = False
        self.text(written)
        return False

    def _give_reasoning(self, end: int) -> None:
        written, last = self._written, self._written.tell()
        written.seek(self._given)
        self._parts.reasoning(written.read(end - self._given))
        written.seek(last)
        self._given, self._calls = end, []
