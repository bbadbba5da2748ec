"""Keeps what each choice of a turn says, from the same events that its client is sent."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gateway.chat.events import MessageBuilder, PartEvent
from gateway.chat.messages import Message
from gateway.generation.job import Update


@dataclass(frozen=True, slots=True)
class SampledReply:
    """One finished choice: the message that the client got, and the ids behind it."""

    message: Message
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    finish_reason: str


class RecordedChoice:
    """What one choice has said so far."""

    __slots__ = ("finish_reason", "logprobs", "message", "token_ids")

    def __init__(self) -> None:
        self.message = MessageBuilder()
        self.token_ids = array("I")
        self.logprobs = array("d")
        self.finish_reason = ""

    def observe(self, update: Update, events: list[PartEvent]) -> None:
        self.message.add(events)
        self.token_ids.fromlist(update.token_ids)
        for info in update.infos or ():
            self.logprobs.append(info.logprob)
        if update.finish_reason:
            self.finish_reason = update.finish_reason

    def grow(self, token_id: int, logprob: float, text: str) -> None:
        """As `observe` does for one id that adds `text` to the open part."""
        self.message.grow(text)
        self.token_ids.append(token_id)
        self.logprobs.append(logprob)

    def reply(self, as_sent_back: Callable[[Message], Message] | None) -> SampledReply:
        message = self.message.message()
        if as_sent_back is not None:
            message = as_sent_back(message)
        return SampledReply(message, self.token_ids, self.logprobs, self.finish_reason)


class Recorder:
    """Observes one turn's reply, whichever protocol carries it."""

    def __init__(self, choices: int) -> None:
        self.choices = [RecordedChoice() for _ in range(choices)]
        self.as_sent_back: Callable[[Message], Message] | None = None
        """For a protocol whose client gets less of a message than the events hold."""

    def count_ids(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    def replies(self) -> list[SampledReply]:
        """Every choice, once all have finished."""
        return [choice.reply(self.as_sent_back) for choice in self.choices]
