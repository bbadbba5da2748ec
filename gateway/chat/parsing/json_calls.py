"""Reads the arguments of a call that are JSON, or literals much like it."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection

from gateway.chat.parsing.cursor import Cursor, Emit, MalformedError, Reading
from gateway.chat.parsing.json_values import Notation, ValueReader, as_json

_LABELS = ("type", "id", "index")
"""Members that models put beside a call's name and arguments, and that mean nothing to us."""


def read_json_arguments(cursor: Cursor, notation: Notation, emit: Emit) -> Reading[None]:
    """An object. Models also write it inside a string, as OpenAI does, or write null for none."""
    yield from cursor.space()
    if (yield from cursor.peek()) == "{":
        yield from ValueReader(cursor, notation, emit).value()
        return
    pieces: list[str] = []
    try:
        yield from ValueReader(cursor, notation, pieces.append).value()
        written = "".join(pieces)
        if written.startswith('"'):
            inside = _decode_string(written).strip() or "null"
            written = as_json(inside, notation.marks) or ""
        if not written.startswith(("{", "null")):
            raise MalformedError
    except MalformedError:
        emit("".join(pieces))
        raise
    emit("{}" if written == "null" else written)


class ObjectCall:
    """Reads one JSON object that holds a call's name and its arguments, in either order."""

    def __init__(
        self,
        cursor: Cursor,
        notation: Notation,
        arguments_keys: Collection[str],
        start_call: Callable[[str], None],
        emit: Emit,
    ) -> None:
        self._cursor = cursor
        self._notation = notation
        self._arguments_keys = arguments_keys
        self._start_call = start_call
        self._emit = emit
        self._name = ""
        self._is_started = False
        self._early_arguments: list[str] = []
        self._has_arguments = False
        self._others: list[str] = []
        """The keys of members that belong to no call."""

    def read(self, known_names: Collection[str] | None) -> Reading[None]:
        """With `known_names`, no markup says that it is a call, so it must plainly be one."""
        yield from self._cursor.space()
        yield from self._members(known_names, is_outermost=True)
        if not self._name:
            raise MalformedError
        if self._others and not self._has_arguments:
            self._emit_if_started("{" + self._others[0])  # Or it would pass for no arguments.
            raise MalformedError
        self._start()
        if not self._has_arguments:
            self._emit("{}")

    def _members(self, known_names: Collection[str] | None, *, is_outermost: bool) -> Reading[None]:
        cursor = self._cursor
        if (yield from cursor.peek()) != "{":
            raise MalformedError
        cursor.skip()
        while True:
            yield from cursor.space()
            if (yield from cursor.peek()) != "}":
                yield from self._member(known_names, is_outermost)
                yield from cursor.space()
            letter = yield from cursor.peek()
            if letter in ",}":
                cursor.skip()
            if letter == "}" or (letter not in ',"' and self._name and self._has_arguments):
                return  # Whole arguments make a call, also where the brace around them is missing.
            if letter != ",":
                raise MalformedError

    def _member(self, known_names: Collection[str] | None, is_outermost: bool) -> Reading[None]:
        cursor = self._cursor
        written_key = yield from self._gather(lambda reader: reader.key(":"))
        key = _decode_string(written_key)
        yield from cursor.space()
        if key in self._arguments_keys and not self._has_arguments:
            if self._name:
                self._start()
            emit = self._emit if self._name else self._early_arguments.append
            yield from read_json_arguments(cursor, self._notation, emit)
            self._has_arguments = True
        elif key == "function" and is_outermost and (yield from cursor.peek()) == "{":
            yield from self._members(known_names, is_outermost=False)
        elif key in ("name", "function") and not self._name:
            self._name = _decode_string((yield from self._gather(ValueReader.value)))
            if not (self._name and self._name.isprintable()):
                raise MalformedError
            if known_names is None:
                self._start()
            elif self._name not in known_names:
                raise MalformedError
        elif key in _LABELS or (known_names is None and not self._has_arguments):
            self._others += [] if key in _LABELS else [written_key]
            yield from self._gather(ValueReader.value)
        else:  # It may be an argument that a stray brace has shut out.
            self._emit_if_started(f", {written_key}: ")
            raise MalformedError

    def _start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._start_call(self._name)
            self._emit("".join(self._early_arguments))

    def _emit_if_started(self, text: str) -> None:
        if self._is_started:
            self._emit(text)

    def _gather(self, read: Callable[[ValueReader], Reading[None]]) -> Reading[str]:
        pieces: list[str] = []
        yield from read(ValueReader(self._cursor, self._notation, pieces.append))
        return "".join(pieces)


def _decode_string(written: str) -> str:
    if not written.startswith('"'):
        raise MalformedError
    text: str = json.loads(written)
    try:
        text.encode()
    except UnicodeEncodeError:  # An escape for half of a character, which would pass for a mark.
        raise MalformedError from None
    return text
