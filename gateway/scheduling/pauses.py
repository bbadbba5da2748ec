"""Learns from the traffic how soon runs come back. That is the scheduler's only time scale."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import deque

_REMEMBERED = 256
_QUANTILE = 0.95
_MOST_MEDIANS = 10


class Pauses:
    """The latest times from the end of one turn to the arrival of the next."""

    def __init__(self) -> None:
        self.horizon = 0.0
        """A history that has been idle for longer has probably ended."""
        self.mean = 0.0
        self._in_order: deque[float] = deque()
        self._sorted: list[float] = []

    def add(self, seconds: float) -> None:
        pauses = self._sorted
        if len(pauses) == _REMEMBERED:
            del pauses[bisect_left(pauses, self._in_order.popleft())]
        self._in_order.append(seconds)
        insort(pauses, seconds)
        # Some pauses last hours, and to wait for those would leave the cache unused.
        longest = _MOST_MEDIANS * pauses[len(pauses) // 2]
        self.horizon = min(pauses[int(_QUANTILE * len(pauses))], longest)
        self.mean += (min(seconds, self.horizon) - self.mean) / min(len(pauses), 64)
