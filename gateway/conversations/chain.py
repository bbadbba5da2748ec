"""A chain of stored replies as a request uses it: to extend its ids, and to add a reply to it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from msgspec import msgpack, structs

from gateway.caller import Caller
from gateway.chat.dialect import Dialect
from gateway.chat.messages import ChatInput, Message, Text
from gateway.chat.rendering.base import Prompt
from gateway.conversations.conversations import Conversations
from gateway.conversations.namespaces import StoredModel
from gateway.conversations.open_turn import OpenTurn
from gateway.conversations.opening import Place
from gateway.conversations.reasons import ALREADY_ANSWERED
from gateway.conversations.recorder import SampledReply
from gateway.conversations.replies import Earlier, of_namespace
from gateway.conversations.reply_fields import (
    CARRIED,
    MESSAGES,
    MODEL,
    RECORD,
    SAMPLE,
    document_field,
    pack_messages,
)
from gateway.conversations.reply_stores import Fields
from gateway.conversations.stores import Seen
from gateway.conversations.turns import Tree, turn_of
from gateway.errors import BadRequestError, UnavailableError
from gateway.threads import run_sized

_SAMPLE = [Message("system", (Text("a"),)), Message("user", (Text("b"),))]


class Chain:
    """The records of the earlier replies make a tree, in which a turn opens as in a conversation.

    It belongs to one request.
    """

    def __init__(
        self, conversations: Conversations, caller: Caller, model: StoredModel, earlier: Earlier
    ) -> None:
        self.has_store = conversations.is_on
        self.has_earlier = bool(earlier.last_id)
        self._conversations = conversations
        self._caller = caller
        self._model = model
        self._earlier = earlier

    async def open_turn(self, dialect: Dialect, chat: ChatInput, adapter: str | None) -> OpenTurn:
        replies = self._earlier.replies
        own = {}
        if replies:
            namespace = await self._conversations.store.namespaces.of(self._model)
            own = of_namespace(dict(enumerate(replies)), namespace)
        records = [fields[RECORD] for fields in own.values()]

        def open_in_tree() -> OpenTurn:
            return Place(Tree(records), chat, adapter, _top_of(chat, dialect)).open(dialect)

        size = self._caller.work_size + Seen.of(records).work_size
        turn = await run_sized(size, open_in_tree)
        if not replies:
            return turn
        if MODEL not in replies[-1]:
            turn.branched_because = "the prompt of the previous reply was truncated"
        elif len(replies) - 1 not in own:
            turn.branched_because = "the previous reply is another model's"
        elif not turn.branched_because:
            if turn.parent != turn_of(records[-1]).id:
                turn.branched_because = "the previous reply had other instructions or tools"
            elif self._earlier.is_followed:
                turn.branched_because = ALREADY_ANSWERED
        return turn

    async def next_prompt(self, dialect: Dialect, chat: ChatInput, adapter: str | None) -> Prompt:
        return (await self.open_turn(dialect, chat, adapter)).prompt

    @contextmanager
    def answering(self, turn: OpenTurn) -> Iterator[dict[str, str]]:
        """Around the generation. It gives the headers that say where the turn has its place."""
        with self._conversations.answering(self._earlier.last_id or turn.id, turn, 1):
            yield turn.headers()

    async def keep_alive(self) -> None:
        """Until this is cancelled, the earlier replies do not expire."""
        conversations, last_id = self._conversations, self._earlier.last_id
        await conversations.keep_using(
            lambda: conversations.replies.use(self._caller.owner, last_id)
        )

    def turn_fields(
        self,
        turn: OpenTurn,
        messages: Sequence[Message],
        carried: bytes,
        reply: SampledReply,
        *,
        is_exact: bool,
    ) -> dict[str, bytes]:
        """What later turns need of this one. It has no record unless its prompt `is_exact`."""
        asked = messages if turn.prefill is None else messages[:-1]
        fields = {MESSAGES: pack_messages([*asked, turn.whole(reply.message)])}
        if carried:
            fields[CARRIED] = carried
        if is_exact:
            if turn.parent is not None and not self._has_turn(turn.parent):
                # It extends a turn of a named conversation, which may go before this reply does.
                turn = replace(turn, parent=None, inherited=0, inherits_experts=False, steps=b"")
            sample = turn.sample(reply, 0)
            fields[RECORD] = turn.record(reply, 0, sample, holds_sample=False)
            fields[SAMPLE] = msgpack.encode(sample)
        return fields

    async def keep(
        self,
        reply_id: str,
        documents: Mapping[str, bytes],
        turn: Fields,
        referable: Collection[str] = (),
    ) -> bool:
        """Whether the reply is stored. `turn` is from `turn_fields`, or empty while unfinished."""
        fields = {document_field(name): data for name, data in documents.items()} | dict(turn)
        owner, parent = self._caller.owner, self._earlier.last_id
        store, replies = self._conversations.store, self._conversations.replies
        if not self.has_store:
            return False
        if RECORD in fields:
            try:
                fields[MODEL] = (await store.namespaces.of(self._model)).encode()
            except UnavailableError:
                replies.outcomes["failed"] += 1
                return False
        return await replies.keep(owner, reply_id, parent, fields, referable)

    def _has_turn(self, turn_id: str) -> bool:
        records = (fields[RECORD] for fields in self._earlier.replies if RECORD in fields)
        return turn_id in Tree(records).turns


def _top_of(chat: ChatInput, dialect: Dialect) -> ChatInput:
    """Without its effort, if the template writes a history alike either way.

    Clients often give an effort on the first turn only, and that should not end an exact chain.
    """

    def sample(effort: str | None) -> list[int]:
        given = ChatInput(
            messages=_SAMPLE, variables=chat.variables, reasoning_effort=effort, opens_reply=False
        )
        return dialect.renderer.render(given).ids

    with suppress(BadRequestError):
        if chat.reasoning_effort is not None and sample(chat.reasoning_effort) == sample(None):
            return structs.replace(chat, reasoning_effort=None)
    return chat
