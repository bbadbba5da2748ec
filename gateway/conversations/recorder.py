"""Keeps what each choice of a turn says, from the same events that its client is sent."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from gateway.chat.events import MessageBuilder, PartEvent
from gateway.chat.messages import Message
from gateway.generation.job import Provenance, Update


@dataclass(frozen=True, slots=True)
class SampledReply:
    """One finished choice: the message that the client got, and the ids behind it."""

    message: Message
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    finish_reason: str
    stopped_by: str = ""
    """The stop string that ended it, if one did."""
    provenance: Provenance | None = None
    mask_sizes: Sequence[int] = ()
    """How many of `mask_ids` are each id's sampling mask, if any id has one."""
    mask_ids: Sequence[int] = ()


class RecordedChoice:
    """What one choice has said so far."""

    __slots__ = (
        "finish_reason",
        "logprobs",
        "mask_ids",
        "mask_sizes",
        "message",
        "provenance",
        "stopped_by",
        "token_ids",
        "unsettled",
    )

    def __init__(self) -> None:
        self.message = MessageBuilder()
        self.token_ids = array("I")
        self.logprobs = array("d")
        self.mask_sizes, self.mask_ids = array("I"), array("I")
        self.finish_reason = self.stopped_by = ""
        self.provenance: Provenance | None = None
        self.unsettled: list[Any] = []
        """An id, its logprob and its text, for each step since the last that `observe` saw.

        A fast path adds those that only grow the open part, and have no sampling mask. One list
        costs it fewer cache misses.
        """

    def observe(self, update: Update, events: list[PartEvent]) -> None:
        if self.unsettled:
            self._settle()
        self.message.add(events)
        self.token_ids.fromlist(update.token_ids)
        for info in update.infos or ():
            self.logprobs.append(info.logprob)
            if info.sampling_mask is not None:
                self._pad_masks(len(self.logprobs) - 1)
                self.mask_sizes.append(len(info.sampling_mask))
                self.mask_ids.fromlist(info.sampling_mask)
        if update.finish_reason:
            self.finish_reason = update.finish_reason
            if self.mask_sizes:
                self._pad_masks(len(self.token_ids))
            self.stopped_by = update.stop_reason if isinstance(update.stop_reason, str) else ""
        self.provenance = update.provenance or self.provenance

    def _pad_masks(self, count: int) -> None:
        self.mask_sizes.extend(repeat(0, count - len(self.mask_sizes)))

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
        return SampledReply(
            message,
            self.token_ids,
            self.logprobs,
            self.finish_reason,
            self.stopped_by,
            self.provenance,
            self.mask_sizes,
            self.mask_ids,
        )


class Recorder:
    """Observes one turn's reply, whichever protocol carries it."""

    def __init__(self, choices: int) -> None:
        self.choices = [RecordedChoice() for _ in range(choices)]
        self.as_sent_back: Callable[[Message], Message] | None = None
        """For a protocol whose client gets less of a message than the events hold."""

    def work_size(self) -> int:
        """What it takes to make the records, for `run_sized`."""
        experts = (c.provenance.routed_experts or b"" for c in self.choices if c.provenance)
        ids = sum(len(choice.token_ids) + len(choice.mask_ids) // 64 for choice in self.choices)
        return ids + sum(map(len, experts)) // 256

    def replies(self) -> list[SampledReply]:
        """Every choice, once all have finished."""
        return [choice.reply(self.as_sent_back) for choice in self.choices]
