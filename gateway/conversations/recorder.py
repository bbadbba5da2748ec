"""Keeps what each choice of a turn says, from the same events that its client is sent."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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

    __slots__ = ("finish_reason", "logprobs", "message", "token_ids", "unsettled")

    def __init__(self) -> None:
        self.message = MessageBuilder()
        self.token_ids = array("I")
        self.logprobs = array("d")
        self.finish_reason = ""
        self.unsettled: list[Any] = []
        """An id, its logprob and its text, for each step since the last that `observe` saw.

        A fast path adds those that only grow the open part. One list costs it fewer cache misses.
        """

    def observe(self, update: Update, events: list[PartEvent]) -> None:
        if self.unsettled:
            self._settle()
        self.message.add(events)
        self.token_ids.fromlist(update.token_ids)
        for info in update.infos or ():
            self.logprobs.append(info.logprob)
        if update.finish_reason:
            self.finish_reason = update.finish_reason

    def _settle(self) -> None:
        steps = self.unsettled
        self.token_ids.fromlist(steps[0::3])
        self.logprobs.fromlist(steps[1::3])
        self.message.grow("".join(steps[2::3]))
        steps.clear()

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
