"""One turn of a conversation, from its prompt to its records. Nothing here waits or stores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gateway.chat.chat import Chat, Prompt
from gateway.chat.template import Context, reasoning_of, text_of
from gateway.conversations.digests import details_of, first_key, keys_of, thought_of
from gateway.conversations.extending import CannotExtendError, new_part
from gateway.conversations.matching import Matches
from gateway.conversations.turns import SHARED_PROMPT_VERSION, Tree, Turn, make_record, new_turn_id
from schemas.messages import Message
from schemas.openai import ChatRequest

_NO_MATCH = "these messages, tools and options lead to no stored reply"
_TAIL_IDS = 1 << 16
"""Enough of a prompt's end to tell whether it leaves the reply inside a region."""


@dataclass(frozen=True, slots=True)
class Sampled:
    """One finished choice: the message that the client got, and the ids behind it."""

    message: Message
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    finish_reason: str


@dataclass(slots=True, kw_only=True)
class OpenTurn:
    """A turn that has its prompt and its place in the tree, but no reply yet."""

    prompt: Prompt
    parent: str | None = None
    inherited: int = 0
    """How many of the prompt's ids the parent's branch already holds."""
    asked: bytes
    """The digest of the messages before the reply."""
    marks: bytes = b""
    prefill: Message | None
    """The start of the reply, if the client gave it."""
    dropped_thought: list[bytes] = field(default_factory=list)
    """The digest of reasoning that a cut reply has, if `prefill` leaves it out."""
    branched_because: str | None
    id: str = field(default_factory=new_turn_id)
    """Of its first choice."""

    def headers(self) -> dict[str, str]:
        if self.branched_because:
            return {
                "x-conversation-turn": "branched",
                "x-conversation-reason": self.branched_because,
            }
        return {"x-conversation-turn": "started" if self.parent is None else "extended"}

    def records(self, choices: Iterable[Sampled]) -> list[bytes]:
        """One for each choice. Only the first holds the prompt."""
        records: list[bytes] = []
        for choice in choices:
            reply = self._whole(choice.message)
            turn = Turn(
                version=SHARED_PROMPT_VERSION if records else 1,
                id=new_turn_id() if records else self.id,
                parent=self.parent,
                key=keys_of(self.asked, [reply])[-1],
                details=self.dropped_thought + details_of(reply),
                finish_reason=choice.finish_reason,
                asked=self.asked,
                marks=b"" if records else self.marks,
                prompt_of=self.id if records else None,
            )
            prompt = () if records else self.prompt.ids[self.inherited :]
            records.append(make_record(turn, prompt, choice.token_ids, choice.logprobs))
        return records

    def _whole(self, reply: Message) -> Message:
        if self.prefill is None:
            return reply
        joined = {
            "content": text_of(self.prefill) + text_of(reply),
            "reasoning": reasoning_of(self.prefill) + reasoning_of(reply),
        }
        return reply.model_copy(update=joined)


def open_turn(
    tree: Tree, chat: Chat, request: ChatRequest, context: Context, adapter: str | None
) -> OpenTurn:
    messages = request.messages
    matches = Matches(tree, first_key(request, adapter), messages)
    prefill = messages[-1] if request.continue_final_message else None
    complete = len(messages) - (prefill is not None)
    asked = matches.keys[complete]

    def after(parent: Turn, count: int, ids: list[int], new: Prompt) -> OpenTurn:
        is_answered = parent.id in tree.parents
        return OpenTurn(
            prompt=Prompt(ids + new.ids, new.opened),
            parent=parent.id,
            inherited=len(ids),
            asked=asked,
            marks=b"".join(matches.marks[count:complete]),
            prefill=prefill,
            branched_because="that turn already has a reply after it" if is_answered else None,
        )

    if prefill and (cut := matches.cut_reply()):
        ids = tree.ids_to(cut)
        turn = after(cut, complete, ids, Prompt([], chat.opened_by(ids[-_TAIL_IDS:])))
        if not thought_of(prefill) and len(cut.details) > len(prefill.tool_calls):
            turn.dropped_thought = cut.details[:1]
        return turn

    reason = _NO_MATCH if tree.turns else None
    if found := matches.parent(complete):
        parent, count = found
        ids = tree.ids_to(parent)
        try:
            new = new_part(chat, messages[:count], messages[count:], context, ids[-1])
            return after(parent, count, ids, new)
        except CannotExtendError as error:
            reason = str(error)
    return OpenTurn(
        prompt=chat.prompt(messages, context),
        asked=asked,
        marks=b"".join(matches.marks[:complete]),
        prefill=prefill,
        branched_because=reason,
    )
