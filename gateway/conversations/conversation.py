"""One conversation as a request uses it: to take a turn, to export it or to delete it."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from gateway.caller import Caller
from gateway.chat.dialect import Dialect
from gateway.chat.messages import ChatInput
from gateway.chat.rendering.base import Prompt
from gateway.conversations.conversations import Conversations, tree_of
from gateway.conversations.opening import OpenTurn, open_turn
from gateway.conversations.recorder import Recorder
from gateway.conversations.replies import records_of
from gateway.conversations.stores import Seen
from gateway.conversations.turns import Tree
from gateway.errors import ApiError, BadRequestError
from gateway.threads import run_sized


class Conversation:
    """One conversation, as one request sees it.

    It belongs to its caller's key, and to one model, as its ids mean nothing to another.
    """

    def __init__(
        self, conversations: Conversations, caller: Caller, model_root: str, conversation_id: str
    ) -> None:
        if not conversations.is_on:
            message = "This server keeps no conversations. Its operator can give it a --store."
            raise ApiError(404, "conversations_off", message)
        if not re.fullmatch(r"[^\x00-\x1f]{1,256}", conversation_id):
            message = "A conversation's id has 1 to 256 characters, and no control character."
            raise BadRequestError(message, "conversation_id")
        self.name = f"{caller.owner}:{model_root}:{conversation_id}"
        self.conversations = conversations
        self.caller = caller
        self._id = conversation_id
        self._model_root = model_root

    async def open_turn(
        self, dialect: Dialect, chat: ChatInput, adapter: str | None, choices: int
    ) -> RecordedTurn:
        with self.caller.holding() as hold:  # Not through the generation, which needs no tree.
            turn, seen = await self.conversations.open(
                self.name,
                hold,
                self.caller.work_size,
                lambda tree: open_turn(tree, dialect, chat, adapter),
            )
        return RecordedTurn(self, turn, seen, choices)

    async def next_prompt(self, dialect: Dialect, chat: ChatInput, adapter: str | None) -> Prompt:
        """The prompt that `open_turn` would give, whether or not the store has room for it."""
        with self.caller.holding() as hold:
            async with self.conversations.reading(self.name, hold) as (tree, seen):
                size = self.caller.work_size + seen.work_size
                turn = await run_sized(size, lambda: open_turn(tree, dialect, chat, adapter))
        return turn.prompt

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[tuple[Tree, Seen]]:
        """If no conversation has this id, the branches through the stored reply that has it."""
        conversations = self.conversations
        with self.caller.holding() as hold:
            async with conversations.reading(self.name, hold) as (tree, seen):
                if tree.turns:
                    yield tree, seen
                    return
            replies = await conversations.replies.through(self.caller.owner, self._id, hold)
            async with tree_of(records_of(replies, self._model_root), hold) as (tree, seen):
                if not tree.turns:
                    raise _not_found()
                yield tree, seen

    async def keep_alive(self) -> None:
        """Until this is cancelled, the conversation does not expire."""

        async def read() -> None:
            with self.caller.holding() as hold:
                await self.conversations.store.read(self.name, hold)

        await self.conversations.keep_using(read)

    async def delete(self) -> None:
        if not await self.conversations.store.delete(self.name):
            raise _not_found()


class RecordedTurn:
    """A turn whose reply is being generated. Show the reply to `recorder`, and then commit it."""

    def __init__(
        self, conversation: Conversation, turn: OpenTurn, seen: Seen, choices: int
    ) -> None:
        self.turn = turn
        self.recorder = Recorder(choices)
        self._conversation = conversation
        self._seen = seen
        self._choices = choices
        self._is_stored = False

    @contextmanager
    def answering(self, *, stream: bool) -> Iterator[dict[str, str]]:
        """Around the generation. It gives the headers that say where the turn has its place."""
        conversations, name = self._conversation.conversations, self._conversation.name
        with conversations.answering(name, self.turn, self._choices):
            try:
                yield self.turn.headers()
            except ApiError:
                if self._is_stored and not stream:  # Its client left with part of a JSON value.
                    conversations.withdraw(name, self.turn.id)
                raise

    async def commit(self) -> None:
        conversation, turn = self._conversation, self.turn
        size = len(turn.prompt.ids) // 16 + self.recorder.count_ids() + 64 * self._choices
        records = await run_sized(size, lambda: turn.records(self.recorder.replies()))
        await conversation.conversations.commit(
            conversation.name, turn, self._seen, records, conversation.caller.check_connected
        )
        self._is_stored = True


def _not_found() -> ApiError:
    return ApiError(404, "conversation_not_found", "There is no such conversation, or it expired.")
