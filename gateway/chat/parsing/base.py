"""The seam between a model's syntax and the parts of its reply. A parser does no I/O."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.chat.events import PartEvent
from gateway.chat.messages import ChatInput
from gateway.chat.rendering.base import Prompt
from gateway.generation.options import StopWatcher


@dataclass(frozen=True, slots=True, kw_only=True)
class TextOptions:
    """What a request asks of its reply's text."""

    is_streamed: bool = False
    skip_special_tokens: bool = True
    stop: Sequence[str] = ()
    include_stop: bool = False
    """The stop string that ends the reply is part of it."""
    min_tokens: int = 0


class ReplyParser(Protocol):
    """Reads one choice's reply, a step at a time. It never raises, whatever the model writes."""

    @property
    def has_called(self) -> bool:
        """Whether the reply so far has a tool call."""

    @property
    def has_whole_call(self) -> bool:
        """Whether it has one that was neither cut nor malformed."""

    @property
    def reasoning_tokens(self) -> int:
        """How many of the ids so far are reasoning, with its delimiters."""

    @property
    def stopped(self) -> str | None:
        """The stop string that the parser has found."""

    def feed(self, token_ids: Sequence[int], text: str) -> list[PartEvent]:
        """Take a step's ids and, if the plan `is_all_text`, their text."""

    def grow(self, token_id: int) -> str:
        """Take an id for which `feed` would give one delta and no more, and return its text.

        For any other id it returns nothing, and the next step must start with that id. It is never
        called if the plan `is_all_text`.
        """

    def finish(self, token_ids: Sequence[int], text: str, *, is_whole: bool) -> list[PartEvent]:
        """Take the last step but for its stop id. A reply `is_whole` if the model ended it."""


@dataclass(frozen=True, slots=True)
class ParsingPlan:
    """How the replies to one request are read."""

    make_parser: Callable[[], ReplyParser]
    """Is called once for each choice."""
    is_all_text: bool = False
    """The reply is one part of text, which the choice makes. Any other parser makes its own."""
    make_stop_watcher: Callable[[], StopWatcher] | None = None


class ReplyFormat(Protocol):
    """How one model writes reasoning and tool calls."""

    parses_calls: bool
    markers: Collection[str]
    """The tokens that mark reasoning and calls."""

    def opens_reasoning(self, chat: ChatInput, prompt: Prompt) -> bool:
        """Whether the prompt leaves the reply inside a thought."""

    def plan_parsing(
        self, chat: ChatInput, prompt: Prompt, options: TextOptions
    ) -> ParsingPlan: ...
