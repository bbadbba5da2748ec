"""Stop strings, matched on text as it arrives.

A piece of text costs one set test when no stop could start in it. Otherwise each stop is searched
for in the piece and the held text, which is shorter than the longest stop. Nothing grows with the
length of the stream.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable


class StopMatcher:
    __slots__ = ("_first_letters", "_held", "_stops", "matched")

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops))
        if "" in self._stops:
            raise ValueError("A stop string cannot be empty")
        self._first_letters = frozenset(stop[0] for stop in self._stops)
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, armed: bool) -> str:
        """Return the text that can no longer be part of a stop.

        A stop that `text` completes counts only if `armed`.
        """
        if not self._held and self._first_letters.isdisjoint(text):
            return text
        window = self._held + text
        if armed and (match := self._first_to_end(window)):
            _, start, self.matched = match
            self._held = ""
            return window[:start]
        cut = self._start_of_candidate(window)
        self._held = window[cut:]
        return window[:cut]

    def could_hold(self, text: str) -> bool:
        return any(text in stop for stop in self._stops)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_to_end(self, window: str) -> tuple[int, int, str] | None:
        """(end, start, stop) of the stop that ends first in the new text; the longest on a tie."""
        seen = len(self._held)
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := window.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        return min(matches, default=None)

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
