"""The events that a resumable stream keeps. No I/O."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right


class EventLog:
    """A stream's newest events, numbered from 1. One buffer holds them, so freeing is instant."""

    __slots__ = ("_data", "_ends", "count")

    def __init__(self) -> None:
        self.count = 0
        """Events so far, which is also the number of the last."""
        self._data = bytearray()
        self._ends = array("Q", [0])
        """Offsets in the whole stream: where `_data` starts, then where each kept event ends."""

    @property
    def dropped(self) -> int:
        """How many of the first events are no longer kept."""
        return self.count + 1 - len(self._ends)

    @property
    def size(self) -> int:
        return len(self._data) + self._ends.itemsize * len(self._ends)

    def add(self, event: bytes) -> int:
        """Give the event its `id:` line and keep it. Returns how much `size` grew."""
        self.count += 1
        event = b"id: %d\n%b" % (self.count, event)
        self._data += event
        self._ends.append(self._ends[-1] + len(event))
        return len(event) + self._ends.itemsize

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
        return before - self.size
