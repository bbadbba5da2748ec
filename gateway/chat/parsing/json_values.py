"""Passes a value on as JSON text while the model writes it.

Valid JSON passes letter for letter, so numbers keep their digits. A slip with one meaning is
mended: a raw newline in a string, single quotes, a bare key, a last comma, `True` or `None`, a
backslash that escapes nothing. Anything else raises `MalformedError`, and is never closed.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from json.encoder import encode_basestring

from pydantic_core import from_json

from gateway.chat.parsing.cursor import Cursor, Emit, MalformedError, Reading
from gateway.chat.parsing.marks import ANY_MARK, END, ENDS, Marks, has_mark
from gateway.chat.parsing.patterns import NOTHING, Choices, Pattern, letter_search, literal

MAX_DEPTH = 128
"""Of lists and objects. A deeper value could not be sent back in a history."""
_LONGEST_MENDED = 16 << 10
"""Of a text that was held back. Mending a longer one at once would hold the event loop."""
KEYWORDS = {"true": "true", "false": "false", "null": "null"} | {
    "True": "true",
    "False": "false",
    "None": "null",
}
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")

_IN_STRING = {quote: letter_search(rf'{quote}"\\\x00-\x1f{ANY_MARK}') for quote in "\"'"}
_TRIPLE = {quote: Choices(triple=[literal(quote * 3)]) for quote in "\"'"}
_AFTER_WORD = letter_search(rf"\s,:\]}}){ANY_MARK}<")
_AFTER_BARE_KEY = {sign: letter_search(rf"{sign},{{}}\n{ANY_MARK}") for sign in ":="}
_ESCAPES = Choices(
    json=[Pattern(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})', "\\")],
    apostrophe=[literal("\\'")],
    python=[Pattern(r"\\(?:[av]|x[0-9a-fA-F]{2}|U000[1-9a-fA-F][0-9a-fA-F]{4})", "\\")],
)


@dataclass(frozen=True, slots=True)
class Notation:
    """How values are written. By default they are JSON."""

    marks: Marks
    is_json: bool = True
    """If not, the model's white space means nothing, and JSON's usual spacing replaces it."""
    opens_raw_string: Choices | None = None
    closes_raw_string: Choices | None = None
    lost_quote: Choices | None = None
    """Inside a string: the end of this call and the start of the next."""

    @classmethod
    def of_literals(
        cls, marks: Marks, raw_quote: str, call_ends: list[Pattern], lost_quote: list[Pattern]
    ) -> Notation:
        if not raw_quote:
            return cls(marks, is_json=False)
        quote = literal(marks.mark(raw_quote))
        closing = quote.before([*map(literal, ",:]})" + ENDS), *call_ends])
        closes = Choices(quote=[closing], lost=[NOTHING.before([x]) for x in lost_quote])
        return cls(marks, False, Choices(quote=[quote]), closes)


def inside_string(text: str, marks: Marks) -> str:
    """Marked text as it stands between JSON's quotes."""
    return encode_basestring(marks.spell(text))[1:-1]


class ValueReader:
    """Reads values from a cursor, and gives their JSON to `emit`."""

    __slots__ = ("_cursor", "_emit", "_notation")

    def __init__(self, cursor: Cursor, notation: Notation, emit: Emit) -> None:
        self._cursor = cursor
        self._notation = notation
        self._emit = emit

    def value(self, depth: int = 0) -> Reading[None]:
        letter = yield from self._cursor.peek()
        if letter not in ("{[" if self._notation.is_json else "{[("):
            if not (yield from self._string()):
                yield from self._word()
        elif depth == MAX_DEPTH:
            raise MalformedError
        elif letter == "{":
            self._cursor.skip()
            yield from self.members(":", "}", depth)
        else:
            self._cursor.skip()
            yield from self._items(
                "[]", "]" if letter == "[" else ")", lambda: self.value(depth + 1)
            )

    def members(self, assign: str, close: str, depth: int = 0) -> Reading[None]:
        """An object whose opening bracket has been read."""
        return self._items("{}", close, lambda: self._member(assign, depth + 1))

    def key(self, assign: str) -> Reading[None]:
        """Up to the sign that follows it."""
        if (yield from self._string()):
            self._emit((yield from self._space()))
            if (yield from self._cursor.peek()) != assign:
                raise MalformedError
        else:
            word = yield from self._cursor.gather_to(_AFTER_BARE_KEY[assign])
            is_key = word.strip().isidentifier() if self._notation.is_json else word.strip()
            if not is_key or (yield from self._cursor.peek()) != assign:
                self._emit(word)
                raise MalformedError
            self._emit(encode_basestring(word.strip()))
        self._cursor.skip()

    def _items(self, brackets: str, close: str, read: Callable[[], Reading[None]]) -> Reading[None]:
        cursor, emit = self._cursor, self._emit
        emit(brackets[0])
        comma, space = "", (yield from self._space())
        while (yield from cursor.peek()) != close:
            emit(comma + space)
            yield from read()
            emit((yield from self._space()))
            comma = space = ""
            if (letter := (yield from cursor.peek())) == ",":
                cursor.skip()
                comma, space = "," if self._notation.is_json else ", ", (yield from self._space())
            elif letter != close:
                raise MalformedError
        cursor.skip()
        emit(space + brackets[1])

    def _member(self, assign: str, depth: int) -> Reading[None]:
        yield from self.key(assign)
        self._emit(":" if self._notation.is_json else ": ")
        self._emit((yield from self._space()))
        yield from self.value(depth)

    def _space(self) -> Reading[str]:
        space = yield from self._cursor.space()
        return space if self._notation.is_json and not space.strip(" \t\r\n") else ""

    def _word(self) -> Reading[None]:
        word = yield from self._cursor.gather_to(_AFTER_WORD)
        if word in KEYWORDS or NUMBER.fullmatch(word):
            self._emit(KEYWORDS.get(word, word))
        elif self._notation.opens_raw_string and word.isidentifier() and word.lower() != "nan":
            self._emit(encode_basestring(word))  # Where keys are bare, a lone word may be too.
        else:
            self._emit(word)
            raise MalformedError

    def _string(self) -> Reading[bool]:
        """False if none starts here."""
        cursor, emit, notation = self._cursor, self._emit, self._notation
        if (quote := (yield from cursor.peek())) in _IN_STRING:
            is_triple = not notation.is_json and (yield from cursor.match(_TRIPLE[quote]))
            if not is_triple:
                cursor.skip()
            emit('"')
            yield from self._rest_of_string(quote, is_triple=bool(is_triple))
        elif notation.opens_raw_string and (yield from cursor.match(notation.opens_raw_string)):
            assert notation.closes_raw_string
            emit('"')
            end = yield from cursor.read_until(notation.closes_raw_string, self._emit_raw)
            if end is None or end.label == "lost":
                raise MalformedError
        else:
            return False
        emit('"')
        return True

    def _rest_of_string(self, quote: str, *, is_triple: bool) -> Reading[None]:
        cursor, lost_quote = self._cursor, self._notation.lost_quote if quote == '"' else None
        while (letter := (yield from cursor.read_to(_IN_STRING[quote], self._emit))) not in ENDS:
            if letter == "\\" and (escape := (yield from cursor.match(_ESCAPES))):
                self._emit_escape(escape.label, escape.text, quote)
                continue
            if lost_quote and has_mark(letter) and (yield from cursor.match(lost_quote)):
                break
            if is_triple and (yield from cursor.match(_TRIPLE[quote])):
                return
            cursor.skip()
            if letter == quote and not is_triple:
                return
            if letter == "\\" and (yield from cursor.peek()) in ENDS:
                self._emit(letter)
            else:
                self._emit_raw(letter)
        raise MalformedError

    def _emit_escape(self, kind: str, text: str, quote: str) -> None:
        if kind == "json":
            self._emit(text)
        elif kind == "apostrophe" or quote == "'" or not self._notation.is_json:
            self._emit_raw(text.encode().decode("unicode_escape"))
        else:
            self._emit_raw(text)

    def _emit_raw(self, text: str) -> None:
        self._emit(inside_string(text, self._notation.marks))


class JsonCopier:
    """Passes on a text that should be one JSON value and nothing else, as it arrives."""

    def __init__(self, marks: Marks, emit: Emit) -> None:
        self._is_valid: bool | None = None
        self._cursor = Cursor(lambda cursor: self._read(cursor, Notation(marks), emit))

    def feed(self, text: str) -> None:
        if self._is_valid is None:
            self._cursor.feed(text)

    def finish(self) -> bool:
        self.feed(END)
        return bool(self._is_valid)

    def _read(self, cursor: Cursor, notation: Notation, emit: Emit) -> Reading[None]:
        try:
            yield from cursor.space()
            yield from ValueReader(cursor, notation, emit).value()
            yield from cursor.space()
            self._is_valid = (yield from cursor.peek()) == END
        except MalformedError:
            self._is_valid = False


def is_valid_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


def as_json(text: str, marks: Marks) -> str | None:
    """The one value that `text` is, with its slips mended, or None."""
    if len(text) > _LONGEST_MENDED:
        spelled = marks.spell(text)
        return spelled if is_valid_json(spelled) else None
    pieces: list[str] = []
    copier = JsonCopier(marks, pieces.append)
    copier.feed(text)
    return "".join(pieces) if copier.finish() else None
