"""Makes JSON of a value that stands between tags, where nothing but its type says what it is."""

from __future__ import annotations

from gateway.chat.parsing.cursor import Emit, MalformedError
from gateway.chat.parsing.json_values import (
    KEYWORDS,
    NUMBER,
    JsonCopier,
    as_json,
    inside_string,
    is_valid_json,
)
from gateway.chat.parsing.marks import Marks
from gateway.chat.parsing.shapes import Kinds

_LONGEST_SCALAR = 64
"""A longer value that may be a string streams as one, unless it starts as another kind."""
_LONGEST_HELD = 1024
"""A longer list or object streams. It can then no longer become a string if it is malformed."""
_BRACKETS = {"[": "array", "{": "object"}
_KIND_OF_KEYWORD = {"true": "boolean", "false": "boolean", "null": "null"}
_EMPTY = {"array": "[]", "object": "{}", "null": "null"}


class TagValue:
    """One value. What fits none of its kinds stays the string that the model wrote."""

    __slots__ = ("_copier", "_emit", "_held", "_is_string", "_kinds", "_length", "_limit", "_marks")

    def __init__(self, kinds: Kinds, marks: Marks, emit: Emit) -> None:
        self._kinds = kinds
        self._marks = marks
        self._emit = emit
        self._held: list[str] = []
        self._length = 0
        self._limit = _LONGEST_SCALAR if "string" in kinds else _LONGEST_HELD
        """The length at which it is next looked at."""
        self._is_string = False
        self._copier: JsonCopier | None = None
        if kinds == {"string"}:
            self._start_string()

    def add(self, text: str) -> None:
        if self._is_string:
            self._emit(inside_string(text, self._marks))
        elif self._copier is not None:
            self._copier.feed(text)
        else:
            self._held.append(text)
            self._length += len(text)
            while self._length > self._limit and not (self._is_string or self._copier):
                self._try_to_stream("".join(self._held)[: self._limit].strip())
                self._limit *= 2

    def end(self) -> None:
        if self._copier is not None:
            if not self._copier.finish():
                raise MalformedError
        elif not self._is_string and (value := self._typed("".join(self._held).strip())):
            self._emit(value)
        else:
            self.give_as_string()
            self._emit('"')

    def give_as_string(self) -> None:
        """Pass on what is held back, as the value ends with no other meaning, or is cut."""
        if not self._is_string and self._copier is None:
            self._start_string()

    def _try_to_stream(self, start: str) -> None:
        is_container = _BRACKETS.get(start[:1]) in self._kinds
        if "string" not in self._kinds and is_container:
            self._copier = JsonCopier(self._marks, self._emit)
            self._copier.feed("".join(self._held))
        elif not (is_container or NUMBER.fullmatch(start + "0")):
            self._start_string()

    def _start_string(self) -> None:
        self._is_string = True
        self._emit('"' + inside_string("".join(self._held), self._marks))

    def _typed(self, text: str) -> str | None:
        """Its JSON, unless it is a string."""
        kinds = self._kinds
        if "string" not in kinds:
            if not text:
                return next((empty for kind, empty in _EMPTY.items() if kind in kinds), None)
            return KEYWORDS.get(text.capitalize()) or as_json(text, self._marks)
        if keyword := KEYWORDS.get(text):
            return keyword if _KIND_OF_KEYWORD[keyword] in kinds else None
        if _BRACKETS.get(text[:1]) in kinds:  # With a slip in it, it may well be meant as text.
            spelled = self._marks.spell(text)
            return spelled if is_valid_json(spelled) else None
        kind = "integer" if text.lstrip("-").isdigit() else "fraction"
        return text if kind in kinds and NUMBER.fullmatch(text) else None
