"""The seam between a chat and its prompt. A renderer does no I/O, and threads may share one."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

from detok import Tokenizer
from gateway.chat.families import Family
from gateway.chat.messages import ChatInput

_ENDING_LETTERS = 1 << 16
_MOST_IDS_PER_LETTER = 4


@dataclass(frozen=True, slots=True)
class Prompt:
    """A rendered chat, or the part of one that follows a stored reply."""

    ids: list[int]
    ending: str
    """Its last text, from which a parser learns whether the reply starts inside a thought."""

    @classmethod
    def of_text(cls, ids: list[int], text: str, chat: ChatInput) -> Prompt:
        return cls(ids, text[-_letters_of_ending(chat) :])

    @classmethod
    def of_ids(cls, ids: list[int], tokenizer: Tokenizer, chat: ChatInput) -> Prompt:
        """For a prompt that was never text."""
        last_ids = ids[-_MOST_IDS_PER_LETTER * _letters_of_ending(chat) :]
        return cls.of_text(ids, tokenizer.decode(last_ids, skip_special_tokens=False), chat)


def _letters_of_ending(chat: ChatInput) -> int:
    """Enough to hold the start of the reply, also of a long one that the model goes on with."""
    if not chat.continues_last_message:
        return _ENDING_LETTERS
    return _ENDING_LETTERS + len(chat.messages[-1].text) + len(chat.messages[-1].reasoning)


@dataclass(frozen=True, slots=True)
class RendererSetup:
    """All that a renderer is made from."""

    tokenizer: Tokenizer
    templates: dict[str, str]
    family: Family
    reply_markers: Collection[str]
    """The tokens that mark reasoning and calls, which an assistant's history may keep."""


class CannotExtendError(Exception):
    """The message says why, in words that fit a header."""


class Renderer(Protocol):
    """Makes prompts in which no user's text can open or close a turn."""

    eos_ids: frozenset[int]
    """The ids with which the model ends a reply, or stops for a tool's result."""
    knows_call_markup: bool
    """False if the calls in its prompts are not written as the model writes its own."""
    thinking_switch: dict[str, Any]
    """The template variables that make the model think. Empty if it does so anyway, or cannot."""

    def check(self, chat: ChatInput) -> None:
        """Raise for options that `render` would refuse, whatever the messages."""

    def render(self, chat: ChatInput) -> Prompt:
        """The whole prompt."""

    def extend(self, chat: ChatInput, known: int, last_id: int) -> Prompt:
        """Only what follows the first `known` messages, or raise `CannotExtendError`.

        The last of those is a reply that the model sampled, up to and including `last_id`.
        """
