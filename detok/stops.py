"""Stop strings, matched on text as it arrives.

A piece of text costs one set test when no stop could start in it. Otherwise each of its letters
costs at most two binary searches among the stops, on average. Nothing grows with the length of the
stream, and streams with the same stops share their tables.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(32)
def _tables(given: frozenset[str]) -> tuple[list[str], frozenset[str], list[str], frozenset[str]]:
    """The stops in order and their first letters; then the same for the stops written backwards.

    Of the backward stops, one that starts with another is left out. So a text can start with at
    most one of them, which is the one that sorts directly before it.
    """
    if "" in given:
        raise ValueError("A stop string cannot be empty")
    backward: list[str] = []
    for stop in sorted(stop[::-1] for stop in given):
        if not (backward and stop.startswith(backward[-1])):
            backward.append(stop)
    first_letters = frozenset(stop[0] for stop in given)
    return sorted(given), first_letters, backward, frozenset(stop[0] for stop in backward)


class StopMatcher:
    """Holds back the text that could still become a stop, and says when one has matched."""

    __slots__ = ("_backward", "_first_letters", "_held", "_last_letters", "_stops", "matched")

    def __init__(self, stops: Iterable[str]) -> None:
        tables = _tables(frozenset(stops))
        self._stops, self._first_letters, self._backward, self._last_letters = tables
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, may_stop: bool) -> str:
        """Return the text that can no longer be part of a stop.

        A stop that `text` completes counts only if `may_stop`.
        """
        if not self._held and self._first_letters.isdisjoint(text):
            return text
        window = self._held + text
        if (
            may_stop
            and not self._last_letters.isdisjoint(text)
            and (end := self._first_end(window))
        ):
            self.matched = max(filter(window[:end].endswith, self._stops), key=len)
            self._held = ""
            return window[: end - len(self.matched)]
        cut = self._start_of_candidate(window)
        self._held = window[cut:]
        return window[:cut]

    def could_hold(self, text: str) -> bool:
        return any(text in stop for stop in self._stops)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_end(self, window: str) -> int:
        """The first place in the new text at which a stop ends, or 0."""
        stops, backward = self._backward, window[::-1]
        for end in range(len(self._held) + 1, len(window) + 1):
            if window[end - 1] in self._last_letters:
                before = backward[-end:]
                if before.startswith(stops[bisect_right(stops, before) - 1]):
                    return end
        return 0

    def _start_of_candidate(self, window: str) -> int:
        """Where the longest suffix begins that more text could turn into a stop."""
        stops = self._stops
        for start, letter in enumerate(window):
            if letter in self._first_letters:
                suffix = window[start:]
                # The stops that properly extend the suffix sort directly after it.
                after = bisect_left(stops, suffix + "\0")
                if after < len(stops) and stops[after].startswith(suffix):
                    return start
        return len(window)
