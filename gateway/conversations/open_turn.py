"""A turn between its prompt and its records."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec
import numpy

from gateway.chat.messages import Message, Reasoning, Text
from gateway.chat.rendering.base import Prompt
from gateway.conversations.digests import details_of, keys_of, stop_mark
from gateway.conversations.recorder import SampledReply
from gateway.conversations.samples import Experts, RequestFacts, Sample, encode_sampling
from gateway.conversations.turns import (
    ID_TYPE,
    SHARED_PROMPT_VERSION,
    Turn,
    make_record,
    new_turn_id,
)

_MOST_STOPS = 16


@dataclass(slots=True, kw_only=True)
class OpenTurn:
    """A turn that has its prompt and its place in the tree, but no reply yet."""

    prompt: Prompt
    parent: str | None = None
    inherited: int = 0
    """How many of the prompt's ids the parent's branch already holds."""
    inherits_experts: bool = False
    """That branch also holds the routed experts of those ids, but for the last."""
    asked: bytes
    """The digest of the messages before the reply."""
    marks: bytes = b""
    steps: bytes = b""
    top: bytes = b""
    prefill: Message | None
    """The start of the reply, if the client gave it."""
    dropped_thought: list[bytes] = field(default_factory=list)
    """The digest of reasoning that a cut reply has, if `prefill` leaves it out."""
    branched_because: str | None
    id: str = field(default_factory=new_turn_id)
    """Of its first choice."""
    facts: RequestFacts = field(default_factory=RequestFacts)

    def headers(self) -> dict[str, str]:
        if self.branched_because:
            return {
                "x-conversation-turn": "branched",
                "x-conversation-reason": self.branched_because,
            }
        return {"x-conversation-turn": "started" if self.parent is None else "extended"}

    def records(self, choices: Iterable[SampledReply]) -> list[bytes]:
        """One for each choice. Only the first holds the prompt, and what else they all share."""
        records: list[bytes] = []
        shares_experts = False
        for index, choice in enumerate(choices):
            sample = self.sample(choice, index, shares_experts=shares_experts)
            shares_experts |= not index and sample.experts is not None
            records.append(self.record(choice, index, sample, holds_sample=True))
        return records

    def record(
        self, choice: SampledReply, index: int, sample: Sample, *, holds_sample: bool
    ) -> bytes:
        reply = self.whole(choice.message)
        turn = Turn(
            version=1,
            id=self.id,
            parent=self.parent,
            key=keys_of(self.asked, [reply])[-1],
            details=self.dropped_thought + details_of(reply),
            finish_reason=choice.finish_reason,
            asked=self.asked,
            has_experts=sample.experts is not None,
        )
        if index:
            turn.version, turn.id, turn.prompt_of = SHARED_PROMPT_VERSION, new_turn_id(), self.id
        else:
            turn.marks, turn.steps, turn.top = self.marks, self.steps, self.top
        stops = dict.fromkeys(stop.strip() for stop in (choice.stopped_by, *self.facts.stop))
        if marks := [stop_mark(stop) for stop in [*filter(None, stops)][:_MOST_STOPS]]:
            turn.stops, turn.text_length = marks, len(reply.text.strip())
        prompt = () if index else self.prompt.ids[self.inherited :]
        logprobs = choice.logprobs
        if len(logprobs) != len(choice.token_ids):  # An engine gave none. They export as null.
            logprobs = [math.nan] * len(choice.token_ids)
        more = {"sample": msgspec.msgpack.encode(sample)} if holds_sample else {}
        return make_record(turn, prompt, choice.token_ids, logprobs, **more)

    def sample(self, choice: SampledReply, index: int, *, shares_experts: bool = False) -> Sample:
        facts, count = self.facts, len(choice.token_ids)
        sample = Sample(response_id=facts.response_id, adapter=facts.adapter)
        if index < len(facts.seeds):
            sample.seed = facts.seeds[index]
        if not index and facts.sampling:
            sample.sampling, sample.metadata = encode_sampling(facts.sampling), facts.metadata
        if len(choice.mask_sizes) == count:
            sample.mask_sizes = memoryview(numpy.asarray(choice.mask_sizes, ID_TYPE).tobytes())
            sample.mask_ids = memoryview(numpy.asarray(choice.mask_ids, ID_TYPE).tobytes())
        if made := choice.provenance:
            sample.logprobs_mode = made.logprobs_mode
            sample.weight_versions = [(s.version, s.start, s.end) for s in made.weight_versions]
        if made and made.routed_experts:
            # An engine gives the whole prompt's each time. To keep them all would be quadratic.
            asked = len(self.prompt.ids)
            known = asked if shares_experts else self.inherited if self.inherits_experts else 1
            sample.experts = Experts.of(made.routed_experts, known - 1, asked + count - 1)
        return sample

    def whole(self, reply: Message) -> Message:
        """With the start that the client gave."""
        if self.prefill is None:
            return reply
        start = (Reasoning(self.prefill.reasoning), Text(self.prefill.text))
        return Message(reply.role, start + reply.parts)
