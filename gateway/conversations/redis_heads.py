"""Remembers the heads of the records that were last read from Redis.

A list only grows, so a turn then asks only for the heads that are new. Redis confirms each time
that the last one here is still in its place.
"""

from __future__ import annotations

from collections import OrderedDict

from gateway.conversations.stores import Seen

Heads = tuple[tuple[bytes, ...], Seen]

_MOST_BYTES = 32 << 20
_BYTES_AROUND = 48


class KnownHeads:
    """Forgets the least recently used conversation first."""

    def __init__(self) -> None:
        self._lists: OrderedDict[str, tuple[Heads, int]] = OrderedDict()
        self._size = 0

    def get(self, name: str) -> Heads:
        return self._lists[name][0] if name in self._lists else ((), Seen())

    def set(self, name: str, heads: tuple[bytes, ...], seen: Seen) -> None:
        self.forget(name)
        size = sum(map(len, heads)) + _BYTES_AROUND * (len(heads) + 16) + len(name)
        if heads and size <= _MOST_BYTES:
            self._lists[name] = (heads, seen), size
            self._size += size
        while self._size > _MOST_BYTES:
            self.forget(next(iter(self._lists)))

    def forget(self, name: str) -> None:
        if name in self._lists:
            self._size -= self._lists.pop(name)[1]
