"""One conversation as a request uses it: to take a turn, or to export, annotate or delete it."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import msgspec

from gateway.caller import Caller
from gateway.chat.dialect import Dialect
from gateway.chat.messages import ChatInput
from gateway.chat.rendering.base import Prompt
from gateway.conversations.conversations import Conversations, tree_of
from gateway.conversations.namespaces import StoredModel
from gateway.conversations.open_turn import OpenTurn
from gateway.conversations.opening import Place
from gateway.conversations.recorder import Recorder
from gateway.conversations.replies import of_namespace
from gateway.conversations.reply_fields import NOTES, RECORD, SAMPLE
from gateway.conversations.reply_stores import Fields, cost_of
from gateway.conversations.sample_tree import SampleTree
from gateway.conversations.samples import Metadata
from gateway.conversations.stores import Seen, name_of
from gateway.conversations.turns import Tree, make_note, turn_of
from gateway.errors import ApiError, BadRequestError
from gateway.threads import ON_LOOP_BYTES, run_sized


class Conversation:
    """One conversation, as one request sees it.

    It belongs to one team, and to one model, as its ids mean nothing to another.
    """

    def __init__(
        self,
        conversations: Conversations,
        caller: Caller,
        model: StoredModel,
        conversation_id: str,
        owner: str | None = None,
    ) -> None:
        """Only an admin's request may have another `owner` than its caller."""
        conversations.check_on()
        if not re.fullmatch(r"[^\x00-\x1f]{1,256}", conversation_id):
            message = "A conversation's id has 1 to 256 characters, and no control character."
            raise BadRequestError(message, "conversation_id")
        self.id = conversation_id
        self.owner = caller.owner if owner is None else owner
        self.name = ""
        """In the store. It is known once the conversation has been used."""
        self.conversations = conversations
        self.caller = caller
        self._model = model

    async def open_turn(
        self, dialect: Dialect, chat: ChatInput, adapter: str | None, choices: int
    ) -> RecordedTurn:
        """Refuses the turn now if its prompt alone could not be stored."""
        turn, seen = await self._open(dialect, chat, adapter, needs_room=True)
        new_ids = len(turn.prompt.ids) - turn.inherited
        self.conversations.limits.check_conversation(seen.count + 1, seen.size + 4 * new_ids)
        return RecordedTurn(self, turn, seen, choices)

    async def next_prompt(self, dialect: Dialect, chat: ChatInput, adapter: str | None) -> Prompt:
        """The prompt that `open_turn` would give, whether or not the store has room for it."""
        turn, _ = await self._open(dialect, chat, adapter, needs_room=False)
        return turn.prompt

    @asynccontextmanager
    async def reading(
        self, *, as_replies: bool = False
    ) -> AsyncIterator[tuple[SampleTree, Seen | None]]:
        """If no conversation has this id, the branches through the stored reply that has it.

        Those have no `Seen`.
        """
        conversations, namespace = self.conversations, await self._find()
        with self.caller.holding() as hold:
            if not as_replies:
                async with conversations.reading(self.name, hold) as (tree, seen):
                    if tree.turns:
                        yield await run_sized(seen.work_size, lambda: SampleTree(tree)), seen
                        return
            found = await conversations.replies.through(self.owner, self.id, hold)
            replies = of_namespace(found, namespace)
            async with tree_of([fields[RECORD] for fields in replies.values()], hold) as tree:
                if not tree.turns:
                    raise not_found()
                size = sum(64 + cost_of(fields) // 64 for fields in replies.values())
                yield await run_sized(size, lambda: _samples_of(tree, replies)), None

    async def exists(self) -> bool:
        """As a conversation, or as a stored reply."""
        namespace = await self._find()
        if await self.conversations.store.renew(self.name):
            return True
        with self.caller.holding() as hold:
            return await self.conversations.replies.is_in(self.owner, self.id, namespace, hold)

    async def annotate(self, turn: str | None, metadata: dict[str, Any]) -> Metadata:
        """Merge `metadata` into the conversation's or a turn's, and give the result."""
        async with self.reading() as (samples, seen):
            size = self.caller.work_size + ON_LOOP_BYTES  # What it merges with may be large.
            note, merged = await run_sized(size, lambda: samples.new_note(turn, metadata))
            # A turn's note lies with its own reply, so that every branch through it finds it.
            holder = samples.samples[note.turns[0]].response_id if note.turns else self.id
        data = msgspec.json.encode(note)
        if seen is not None:
            await self.conversations.store.append(self.name, [make_note(data)], seen, extends=True)
        elif not await self.conversations.replies.annotate(self.owner, holder or self.id, data):
            raise not_found()
        return merged

    async def keep_alive(self) -> None:
        """Until this is cancelled, the conversation does not expire."""
        await self.conversations.keep_using(lambda: self.conversations.store.renew(self.name))

    async def delete(self) -> None:
        """If no conversation has this id, the stored reply that has it and all that follow it."""
        namespace, conversations = await self._find(), self.conversations
        if not await conversations.store.delete(self.name):
            with self.caller.holding() as hold:
                if not await conversations.replies.delete_from(
                    self.owner, self.id, namespace, hold
                ):
                    raise not_found()

    async def _find(self) -> str:
        store, caller = self.conversations.store, self.caller
        namespace = await store.namespaces.of(self._model)
        await self.conversations.joining.wait(self.owner)
        self.name = name_of(self.owner, namespace, self.id)
        if caller.team.keys and self.owner == caller.owner:
            # Two keys may have had one id before they joined. The second keeps its own.
            former = name_of(caller.key_digest, namespace, self.id)
            if await store.pass_on(former, self.owner):
                self.name = former
        return namespace

    async def _open(
        self, dialect: Dialect, chat: ChatInput, adapter: str | None, *, needs_room: bool
    ) -> tuple[OpenTurn, Seen]:
        """Reads the heads of all records, and then the ids of the one branch that is extended."""
        await self._find()
        conversations, store = self.conversations, self.conversations.store
        with self.caller.holding() as hold:  # Not through the generation, which needs no tree.
            async with conversations.reading_heads(self.name, hold) as (tree, seen):
                if needs_room and not tree.turns:
                    await store.check_room(self.name)
                size = self.caller.work_size + 8 * seen.count
                place = await run_sized(size, lambda: Place(tree, chat, adapter))
                records: Sequence[bytes] = ()
                if place.parent is not None:
                    places = tree.places_to(place.parent)
                    records = await store.read_ids(self.name, places, seen, hold)
                    tree.fill_in(places, records)
                size += sum(map(len, records)) // 64
                return await run_sized(size, lambda: place.open(dialect)), seen


def _samples_of(tree: Tree, replies: dict[str, Fields]) -> SampleTree:
    samples, notes, reply_ids = {}, [], {}
    for reply_id, fields in replies.items():
        turn_id = turn_of(fields[RECORD]).id
        samples[turn_id], reply_ids[turn_id] = fields.get(SAMPLE, b""), reply_id
        notes += fields.get(NOTES, b"").splitlines()
    found = SampleTree(tree, samples, notes)
    for turn_id, sample in found.samples.items():  # Also for those stored with no sample.
        sample.response_id = reply_ids[turn_id]
    return found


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
        size = len(turn.prompt.ids) // 16 + self.recorder.work_size() + 64 * self._choices
        records = await run_sized(size, lambda: turn.records(self.recorder.replies()))
        await conversation.conversations.commit(
            conversation.name, turn, self._seen, records, conversation.caller.check_connected
        )
        self._is_stored = True


def not_found() -> ApiError:
    return ApiError(404, "conversation_not_found", "There is no such conversation, or it expired.")
