"""For a reply that has no markup: all of it is text."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from detok import Tokenizer
from gateway.chat.events import PartDelta, PartEnd, PartEvent, PartStart
from gateway.chat.families import Family
from gateway.chat.messages import ChatInput
from gateway.chat.parsing.base import ParsingPlan


class PlainParser:
    """Starts its one part at the first step, and gives a delta for each step, even an empty one."""

    __slots__ = ("_has_started",)

    has_called = False

    def __init__(self) -> None:
        self._has_started = False

    def feed(self, token_ids: Sequence[int], text: str) -> list[PartEvent]:
        if self._has_started:
            return [PartDelta("text", text)]
        self._has_started = True
        return [PartStart("text"), PartDelta("text", text)]

    def finish(self, token_ids: Sequence[int], text: str, *, is_whole: bool) -> list[PartEvent]:
        return [*self.feed(token_ids, text), PartEnd("text")]


PLAIN_PARSING = ParsingPlan(PlainParser, is_all_text=True)


class PlainFormat:
    """The `ReplyFormat` of a model whose reasoning and calls we do not know."""

    parses_calls = False
    markers: Collection[str] = ()

    def __init__(self, family: Family, tokenizer: Tokenizer) -> None:
        return

    def opens_reasoning(self, prompt_ending: str) -> bool:
        return False

    def plan_parsing(
        self, chat: ChatInput, prompt_ending: str, skip_special_tokens: bool
    ) -> ParsingPlan:
        return PLAIN_PARSING
