"""Keeps what each choice of a turn says, from the same events that its client is sent."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from gateway.chat.events import MessageBuilder, PartEvent
from gateway.chat.messages import Message
from gateway.generation.job import TokenInfos, Update

_INFOS_AT_ONCE = 64
_WORK_PER_UNREAD_INFO = 8


@dataclass(frozen=True, slots=True)
class SampledReply:
    """One finished choice: the message that the client got, and the ids behind it."""

    message: Message
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    finish_reason: str


class _ChoiceSoFar:
    __slots__ = ("finish_reason", "logprobs", "message", "token_ids", "unread")

    def __init__(self) -> None:
        self.message = MessageBuilder()
        self.token_ids = array("I")
        self.logprobs = array("d")
        self.unread: list[tuple[int, TokenInfos]] = []
        """Long runs of infos, and where in `logprobs` each belongs. Reading them takes a thread."""
        self.finish_reason = ""

    def reply(self) -> SampledReply:
        logprobs = self.logprobs[:]
        for position, infos in reversed(self.unread):
            logprobs[position:position] = array("d", [info.logprob for info in infos])
        return SampledReply(self.message.message(), self.token_ids, logprobs, self.finish_reason)


class Recorder:
    """Observes one turn's reply, whichever protocol carries it."""

    def __init__(self, choices: int) -> None:
        self._choices = [_ChoiceSoFar() for _ in range(choices)]

    def observe(self, update: Update, events: list[PartEvent]) -> None:
        choice = self._choices[update.index]
        choice.message.add(events)
        choice.token_ids.fromlist(update.token_ids)
        infos = update.infos or ()
        if len(infos) > _INFOS_AT_ONCE:
            choice.unread.append((len(choice.logprobs), infos))
        else:
            for info in infos:
                choice.logprobs.append(info.logprob)
        if update.finish_reason:
            choice.finish_reason = update.finish_reason

    def work_size(self) -> int:
        """How much work `replies` is, in the unit of `run_sized`."""
        return sum(
            len(choice.token_ids) + _WORK_PER_UNREAD_INFO * sum(len(i) for _, i in choice.unread)
            for choice in self._choices
        )

    def replies(self) -> list[SampledReply]:
        """Every choice, once all have finished."""
        return [choice.reply() for choice in self._choices]
