"""A chain of stored replies as a request uses it: to extend its ids, and to add a reply to it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from msgspec import structs

from gateway.caller import Caller
from gateway.chat.dialect import Dialect
from gateway.chat.messages import ChatInput, Message, Text
from gateway.chat.rendering.base import Prompt
from gateway.conversations.conversations import Conversations
from gateway.conversations.opening import ALREADY_ANSWERED, OpenTurn, open_turn
from gateway.conversations.recorder import SampledReply
from gateway.conversations.replies import Earlier, records_of
from gateway.conversations.reply_fields import (
    CARRIED,
    MESSAGES,
    MODEL,
    RECORD,
    document_field,
    pack_messages,
)
from gateway.conversations.reply_stores import Fields
from gateway.conversations.stores import Seen
from gateway.conversations.turns import Tree, turn_of
from gateway.errors import BadRequestError
from gateway.threads import run_sized

_NOT_THE_LAST = "the previous reply was truncated, or had another model, instructions or tools"
_SAMPLE = [Message("system", (Text("a"),)), Message("user", (Text("b"),))]


class Chain:
    """The records of the earlier replies make a tree, in which a turn opens as in a conversation.

    It belongs to one request.
    """

    def __init__(
        self, conversations: Conversations, caller: Caller, model_root: str, earlier: Earlier
    ) -> None:
        self.has_store = conversations.is_on
        self.has_earlier = bool(earlier.last_id)
        self._conversations = conversations
        self._caller = caller
        self._model_root = model_root
        self._earlier = earlier
        self._records = records_of(earlier.replies, model_root)

    async def open_turn(self, dialect: Dialect, chat: ChatInput, adapter: str | None) -> OpenTurn:
        records = self._records
        size = self._caller.work_size + Seen.of(records).work_size
        turn = await run_sized(
            size, lambda: open_turn(Tree(records), dialect, chat, adapter, _top_of(chat, dialect))
        )
        if self.has_earlier and not turn.branched_because:
            if turn.parent is None or turn.parent != self._last_turn_id():
                turn.branched_because = _NOT_THE_LAST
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
            if turn.parent is not None and turn.parent not in Tree(self._records).turns:
                # It extends a turn of a named conversation, which may go before this reply does.
                turn = replace(turn, parent=None, inherited=0)
            (fields[RECORD],) = turn.records([reply])
            fields[MODEL] = self._model_root.encode()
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
        return self.has_store and await self._conversations.replies.keep(
            owner, reply_id, parent, fields, referable
        )

    def _last_turn_id(self) -> str | None:
        """That of the reply which the request names, if it has ids for this model."""
        records = records_of(self._earlier.replies[-1:], self._model_root)
        return turn_of(records[0]).id if records else None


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
