"""Finds a new turn's place in a tree, makes its prompt, and later its records. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gateway.chat.dialect import Dialect
from gateway.chat.messages import ChatInput, Message, Reasoning, Text, Tool
from gateway.chat.rendering.base import CannotExtendError, Prompt
from gateway.conversations.digests import details_of, first_key, keys_of, thought_of
from gateway.conversations.matching import Matches
from gateway.conversations.recorder import SampledReply
from gateway.conversations.turns import SHARED_PROMPT_VERSION, Tree, Turn, make_record, new_turn_id

ALREADY_ANSWERED = "that turn already has a reply after it"
_NO_MATCH = "these messages, tools and options lead to no stored reply"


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

    def records(self, choices: Iterable[SampledReply]) -> list[bytes]:
        """One for each choice. Only the first holds the prompt."""
        records: list[bytes] = []
        for choice in choices:
            reply = self.whole(choice.message)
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
            logprobs = choice.logprobs
            if len(logprobs) != len(choice.token_ids):  # An engine gave none. They export as null.
                logprobs = [math.nan] * len(choice.token_ids)
            records.append(make_record(turn, prompt, choice.token_ids, logprobs))
        return records

    def whole(self, reply: Message) -> Message:
        """With the start that the client gave."""
        if self.prefill is None:
            return reply
        start = (Reasoning(self.prefill.reasoning), Text(self.prefill.text))
        return Message(reply.role, start + reply.parts)


def _matches(tree: Tree, top: ChatInput, adapter: str | None, messages: list[Message]) -> Matches:
    """If nothing matches, the tools are tried as another protocol spells them.

    Only chat completions keeps a tool's `strict: false`, which means the same as no such field.
    """
    key = first_key(top, adapter)
    matches = Matches(tree, key, messages)
    if tree.turns and top.tools and not matches.has_any:
        for field_of_loose in ({}, {"strict": False}):
            tools = [tool if tool.is_strict else _loose(tool, field_of_loose) for tool in top.tools]
            other = first_key(replace(top, tools=tools), adapter)
            if other != key and (alike := Matches(tree, other, messages)).has_any:
                return alike
    return matches


def _loose(tool: Tool, fields: dict[str, bool]) -> Tool:
    function = {key: value for key, value in tool.definition["function"].items() if key != "strict"}
    return replace(tool, definition=tool.definition | {"function": function | fields})


def open_turn(
    tree: Tree, dialect: Dialect, chat: ChatInput, adapter: str | None, top: ChatInput | None = None
) -> OpenTurn:
    """Extend the stored turn that `chat` goes on from, or render it whole if none can be.

    `top` stands for `chat` in the digest of what a template writes once, at the top.
    """
    messages = chat.messages
    prefill = messages[-1] if chat.continues_last_message else None
    complete = len(messages) - (prefill is not None)
    matches = _matches(tree, top or chat, adapter, messages)
    asked = matches.keys[complete]

    def after(parent: Turn, count: int, inherited: int, prompt: Prompt) -> OpenTurn:
        is_answered = parent.id in tree.parents
        return OpenTurn(
            prompt=prompt,
            parent=parent.id,
            inherited=inherited,
            asked=asked,
            marks=b"".join(matches.marks[count:complete]),
            prefill=prefill,
            branched_because=ALREADY_ANSWERED if is_answered else None,
        )

    if prefill and (cut := matches.cut_reply()):
        ids = tree.ids_to(cut)
        turn = after(cut, complete, len(ids), Prompt.of_ids(ids, dialect.tokenizer, chat))
        if not thought_of(prefill) and len(cut.details) > len(prefill.tool_calls):
            turn.dropped_thought = cut.details[:1]
        return turn

    reason = _NO_MATCH if tree.turns else None
    if found := matches.parent(complete):
        parent, count = found
        ids = tree.ids_to(parent)
        try:
            new = dialect.renderer.extend(chat, count, ids[-1])
            return after(parent, count, len(ids), Prompt(ids + new.ids, new.ending))
        except CannotExtendError as error:
            reason = str(error)
    return OpenTurn(
        prompt=dialect.renderer.render(chat),
        asked=asked,
        marks=b"".join(matches.marks[:complete]),
        prefill=prefill,
        branched_because=reason,
    )
