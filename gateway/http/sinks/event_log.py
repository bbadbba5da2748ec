"""The events of a kept stream. No I/O."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right

_OFFSET_BYTES = 8


class EventLog:
    """A stream's newest events, numbered from 1. One buffer holds them, so freeing is instant."""

    __slots__ = ("_data", "_ends", "count", "size")

    def __init__(self) -> None:
        self.count = 0
        """Events so far, which is also the number of the last."""
        self.size = 0
        """Bytes of memory."""
        self._data = bytearray()
        self._ends = array("Q", [0])
        """Offsets in the whole stream: where `_data` starts, then where each kept event ends."""

    @property
    def dropped(self) -> int:
        """How many of the first events are no longer kept."""
        return self.count + 1 - len(self._ends)

    def add(self, event: bytes) -> None:
        self.count += 1
        self._data += event
        self._ends.append(self._ends[-1] + len(event))
        self.size += len(event) + _OFFSET_BYTES

    def read(self, after: int, most_bytes: int) -> tuple[bytes, int]:
        """Whole events after number `after`, at least one, and the number of the last."""
        ends, first = self._ends, after - self.dropped
        last = max(bisect_right(ends, ends[first] + most_bytes, first) - 1, first + 1)
        return bytes(self._data[ends[first] - ends[0] : ends[last] - ends[0]]), after + last - first

    def drop_oldest(self, least_bytes: int) -> int:
        """Drop that much, but never the last event. Returns how much `size` shrank."""
        ends, before = self._ends, self.size
        count = min(bisect_left(ends, ends[0] + least_bytes), len(ends) - 2)
        if count > 0:
            del self._data[: ends[count] - ends[0]]
            del ends[:count]
            self.size = len(self._data) + _OFFSET_BYTES * (len(ends) - 1)
        return before - self.size
