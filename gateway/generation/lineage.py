"""Which weights sampled each id of an output, and what kind of logprobs came with them."""

from __future__ import annotations

from itertools import pairwise

from gateway.engines.base import LogprobsMode, Origin
from gateway.generation.job import Provenance, WeightSpan


class Lineage:
    """Marks in one output. Each holds from its position up to the next, so an id costs nothing."""

    __slots__ = ("_marks", "_modes")

    def __init__(self) -> None:
        self._marks: list[tuple[int, str | None]] = [(0, None)]
        self._modes: list[tuple[int, LogprobsMode | None]] = []

    def mark(self, position: int, version: str | None) -> None:
        """These weights sample the ids from `position` on, whatever was said of them before."""
        marks = self._marks
        while marks and marks[-1][0] >= position:
            marks.pop()
        if not marks or marks[-1][1] != version:
            marks.append((position, version))

    def mark_mode(self, position: int, mode: LogprobsMode | None) -> None:
        self._modes = [*(each for each in self._modes if each[0] < position), (position, mode)]

    def follow(self, origin: Origin, *, given: int, first: int, length: int) -> None:
        """Take an engine's word, on an output that has `length` ids by now.

        The engine counts from after the `given` ids that were part of its prompt. The ids before
        `first` keep their marks, although it may have repeated them.
        """
        for start, version in origin.weights:
            self.mark(length if start is None else max(given + start, first), version)
        if origin.logprobs_mode:
            self.mark_mode(first, origin.known_mode)

    def spans(self, length: int) -> list[WeightSpan]:
        marks = [*(mark for mark in self._marks if mark[0] < length), (length, None)]
        return [WeightSpan(version, start, end) for (start, version), (end, _) in pairwise(marks)]

    def versions(self, start: int, end: int) -> set[str | None]:
        """Those that sampled any of these ids."""
        return {span.version for span in self.spans(end) if span.end > start}

    def known_modes(self, length: int) -> set[LogprobsMode]:
        return {mode for start, mode in self._modes if mode and start < length}

    def provenance(self, length: int) -> Provenance:
        modes = {mode for start, mode in self._modes if start < length or not start}
        return Provenance(self.spans(length), modes.pop() if len(modes) == 1 else None)
