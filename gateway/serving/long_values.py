"""Lets JSON of any size be sent in pieces, with little memory and without holding the loop.

An encoder hands each list that may be long to `LongValues`, as an iterator. A short one comes
back as a list. A long one comes back as a mark, which is encoded in its place and is filled in
while the bytes are sent.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

from msgspec import Raw

from gateway.serving.json_text import to_json

MARK = b"\x02"
"""JSON escapes control characters, so nothing else in a reply can be taken for this."""

_VALUES_PER_PIECE = 4096
PIECE_BYTES = 64 << 10


class LongValues:
    """The values that one reply has put off."""

    __slots__ = ("_limit", "_numbers", "_waiting")

    def __init__(self, choices: int = 1) -> None:
        # One step can bring an event for every choice, so each may make only its share at once.
        self._limit = max(_VALUES_PER_PIECE // choices, 24)
        self._numbers = count()
        self._waiting: dict[bytes, Iterator[bytes]] = {}

    def list(self, items: Iterable[Any], length: int, values_each: int = 1) -> Any:
        """`items` as a list, or a mark for it."""
        if length * values_each <= self._limit:
            return list(items)
        return self._mark(_list_pieces(iter(items), max(_VALUES_PER_PIECE // values_each, 1)))

    def one_by_one(self, items: Iterable[Any]) -> Any:
        """A mark for a list whose every item may be large."""
        return self._mark(_list_pieces(iter(items), 1))

    def later(self, make: Callable[[], Any]) -> Any:
        """A mark for a value that is known only once all before it has been sent."""
        return self._mark(to_json(make()) for _ in range(1))

    def joined(self, long: str, more: str) -> Any:
        """`long + more`, or a mark for it."""
        if len(long) <= PIECE_BYTES:
            return long + more
        parts = (long[start : start + PIECE_BYTES] for start in range(0, len(long), PIECE_BYTES))
        return self.text(chain(parts, [more]))

    def text(self, parts: Iterable[str]) -> Any:
        """A mark for the string that `parts` join to."""
        return self._mark(_text_pieces(parts))

    def fill_in(self, data: bytes) -> Iterator[bytes]:
        """`data` in pieces, with each mark's value in its place."""
        for position, part in enumerate(data.split(MARK)):
            if position % 2:
                for piece in self._waiting.pop(part):
                    yield from self.fill_in(piece)
            else:
                for start in range(0, len(part), PIECE_BYTES):
                    yield part[start : start + PIECE_BYTES]

    def _mark(self, pieces: Iterator[bytes]) -> Raw:
        number = b"%d" % next(self._numbers)
        self._waiting[number] = pieces
        return Raw(MARK + number + MARK)


def _list_pieces(items: Iterator[Any], batch_size: int) -> Iterator[bytes]:
    yield b"["
    separator = b""
    while batch := list(islice(items, batch_size)):
        yield separator + to_json(batch)[1:-1]
        separator = b","
    yield b"]"


def _text_pieces(parts: Iterable[str]) -> Iterator[bytes]:
    yield b'"'
    for part in parts:
        yield to_json(part)[1:-1]
    yield b'"'
