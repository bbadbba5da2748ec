"""For a reply that has no markup: all of it is text."""

from __future__ import annotations

from collections.abc import Sequence

from gateway.chat.events import PartDelta, PartEnd, PartEvent, PartStart
from gateway.chat.parsing.base import ParsingPlan


class PlainParser:
    """Starts its one part at the first step, and gives a delta for each step, even an empty one."""

    __slots__ = ("_has_started",)

    has_called = has_whole_call = False
    reasoning_tokens = 0
    stopped = None

    def __init__(self) -> None:
        self._has_started = False

    def feed(self, token_ids: Sequence[int], text: str) -> list[PartEvent]:
        if self._has_started:
            return [PartDelta("text", text)]
        self._has_started = True
        return [PartStart("text"), PartDelta("text", text)]

    def grow(self, token_id: int) -> str:
        return ""

    def finish(self, token_ids: Sequence[int], text: str, *, is_whole: bool) -> list[PartEvent]:
        return [*self.feed(token_ids, text), PartEnd("text")]


PLAIN_PARSING = ParsingPlan(PlainParser, is_all_text=True)
