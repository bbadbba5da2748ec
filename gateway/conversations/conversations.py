"""One turn of a conversation, from its prompt to its record."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec

from gateway.chat.chat import Chat, Prompt
from gateway.chat.template import Context, reasoning_of, text_of
from gateway.conversations.extending import CannotExtendError, new_part
from gateway.conversations.matching import (
    details_of,
    find_cut_reply,
    find_parent,
    first_key,
    keys_of,
)
from gateway.conversations.stores import make_store
from gateway.conversations.turns import Tree, Turn, pack_ids, pack_logprobs
from gateway.errors import ApiError
from gateway.generation.job import Update
from gateway.settings import Settings
from gateway.threads import run_sized
from schemas.messages import Message
from schemas.openai import ChatRequest

_NO_MATCH = "these messages, tools and options lead to no stored reply"


@dataclass(slots=True)
class OpenTurn:
    prompt: Prompt
    parent: str | None
    inherited: int
    """How many of the prompt's ids the parent's branch already holds."""
    key: bytes
    """The digest of the messages before the reply."""
    prefill: Message | None
    """The start of the reply, if the client gave it."""
    branched_because: str | None
    is_first: bool

    def headers(self) -> dict[str, str]:
        if self.branched_because:
            return {
                "x-conversation-turn": "branched",
                "x-conversation-reason": self.branched_because,
            }
        return {"x-conversation-turn": "started" if self.is_first else "extended"}

    def record(self, reply: Message, output: Update) -> bytes:
        if self.prefill:
            reply.content = text_of(self.prefill) + text_of(reply)
            reply.reasoning = reasoning_of(self.prefill) + reasoning_of(reply)
        turn = Turn(
            id=secrets.token_hex(8),
            parent=self.parent,
            key=keys_of(self.key, [reply])[-1],
            details=details_of(reply),
            prompt=pack_ids(self.prompt.ids[self.inherited :]),
            sampled=pack_ids(output.token_ids),
            logprobs=pack_logprobs([score.logprob for score in output.scores or ()]),
            finish_reason=output.finish_reason or "",
        )
        return msgspec.msgpack.encode(turn)


class Conversations:
    def __init__(self, settings: Settings) -> None:
        self.store = make_store(settings)
        self._max_bytes = settings.conversation_bytes // 16
        self._answering: Counter[tuple[str, str | None]] = Counter()
        """The turns that requests in this process are going on from."""

    @asynccontextmanager
    async def turn(
        self,
        name: str,
        chat: Chat,
        request: ChatRequest,
        context: Context,
        adapter: str | None,
        size: int,
    ) -> AsyncIterator[OpenTurn]:
        tree = Tree(await self.store.read(name))
        if not tree.turns:
            await self.store.check_room()
        elif tree.size >= self._max_bytes:
            message = f"The conversation has reached its limit of {self._max_bytes} bytes."
            raise ApiError(413, "conversation_too_large", message)
        turn = await run_sized(size, lambda: _open(tree, chat, request, context, adapter))
        place = (name, turn.parent)
        if not turn.branched_because and (self._answering[place] or request.n > 1):
            turn.branched_because = "several replies answer the same turn"
        self._answering[place] += 1
        try:
            yield turn
        finally:
            self._answering[place] -= 1
            if not self._answering[place]:
                del self._answering[place]


def _open(
    tree: Tree, chat: Chat, request: ChatRequest, context: Context, adapter: str | None
) -> OpenTurn:
    messages = request.messages
    keys = keys_of(first_key(request, adapter), messages)
    key, prefill = keys[-1], None
    if request.continue_final_message:
        key, prefill = keys[-2], messages[-1]

    def after(parent: Turn, new: Prompt, ids: list[int]) -> OpenTurn:
        reason = "that turn already has a reply after it" if parent.id in tree.parents else None
        return OpenTurn(
            Prompt(ids + new.ids, new.opened), parent.id, len(ids), key, prefill, reason, False
        )

    complete = messages
    if request.continue_final_message:
        if cut := find_cut_reply(tree, messages, keys[-1]):
            ids = tree.ids_to(cut)
            return after(cut, Prompt([], chat.opened_by(ids)), ids)
        complete = messages[:-1]

    reason = _NO_MATCH if tree.turns else None
    if found := find_parent(tree, complete, keys):
        parent, count = found
        ids = tree.ids_to(parent)
        try:
            return after(
                parent, new_part(chat, messages[:count], messages[count:], context, ids[-1]), ids
            )
        except CannotExtendError as error:
            reason = str(error)
    return OpenTurn(chat.prompt(messages, context), None, 0, key, prefill, reason, True)
