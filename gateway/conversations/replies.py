"""Reads and writes stored replies: OpenAI's responses, and the turns of Anthropic's threads."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from gateway.caller import Hold
from gateway.conversations.reply_fields import (
    CARRIED,
    MESSAGES,
    MODEL,
    NEWEST_VERSION,
    NOTES,
    RECORD,
    SAMPLE,
    VERSION,
    check_version,
    document_field,
)
from gateway.conversations.reply_stores import (
    DELETED,
    MAX_REPLY_BYTES,
    Fields,
    ReplyStore,
    cost_of,
)
from gateway.conversations.stores import MAX_RECORDS
from gateway.errors import ApiError, BadRequestError, UnavailableError
from gateway.pacing import take_turn

K = TypeVar("K")

OUTCOMES = ("stored", "evicted", "refused", "failed")

_ID = re.compile(r"[\w.-]{1,256}", re.ASCII)
_EXCERPT = "+excerpt"
"""Ends the id of a reply's excerpt. No client can name that."""
_EXCERPT_RATIO = 6
_FOLLOWERS_LOOKED_AT = 16
_MOST_NOTE_BYTES = 1 << 20
_MOST_READ_BYTES = 4 * MAX_REPLY_BYTES


@dataclass(frozen=True, slots=True)
class Earlier:
    """The stored replies that a turn goes on from, oldest first. A first turn has none."""

    last_id: str = ""
    replies: Sequence[Fields] = ()
    is_followed: bool = False
    """Another reply already goes on from the last, and has a record: it did not fail."""


class Replies:
    """Every team's stored replies. Each use of one renews it, and those before it."""

    def __init__(self, store: ReplyStore, outcomes: Counter[str]) -> None:
        self.outcomes = outcomes
        """How many replies have met each of `OUTCOMES`."""
        outcomes.update(dict.fromkeys(OUTCOMES, 0))
        self._store = store

    async def keep(
        self,
        owner: str,
        reply_id: str,
        parent: str,
        fields: Fields,
        referable: Collection[str] = (),
    ) -> bool:
        """Add or replace a reply. If it cannot be stored, this says so and does not raise.

        If its `referable` documents are a small part of it, they are also stored as an excerpt. A
        client that refers to every earlier output then keeps only those alive, and not each
        reply's copy of the whole history.
        """
        fields = {VERSION: b"%d" % NEWEST_VERSION, **fields}
        try:
            is_kept = cost_of(fields) <= MAX_REPLY_BYTES and await self._store.put(
                owner, reply_id, parent, fields
            )
        except UnavailableError:
            self.outcomes["failed"] += 1
            return False
        if MESSAGES in fields or not is_kept:  # A background reply is also written as it starts.
            self.outcomes["stored" if is_kept else "refused"] += 1
        excerpt = {name: fields[name] for name in (VERSION, *map(document_field, referable))}
        if is_kept and referable and cost_of(fields) > _EXCERPT_RATIO * cost_of(excerpt):
            with suppress(UnavailableError):
                await self._store.put(owner, reply_id + _EXCERPT, "", excerpt)
        return is_kept

    async def earlier(self, owner: str, reply_id: str, hold: Hold) -> Earlier | None:
        """What a turn needs to go on from a reply, or None if any of that is gone."""
        replies = await self._chain(owner, reply_id, (MESSAGES, CARRIED, RECORD, MODEL), hold)
        if not replies:
            return None
        if MESSAGES not in replies[-1]:
            message = f"{reply_id} has not finished, or it failed. No turn can follow it."
            raise BadRequestError(message, code="previous_response_unfinished")
        later = await self._store.after(owner, reply_id, _FOLLOWERS_LOOKED_AT)
        is_followed = any(MODEL in each for each in await self._read(owner, later, [MODEL], hold))
        return Earlier(reply_id, replies, is_followed)

    async def documents(
        self, owner: str, wanted: Collection[tuple[str, str]], hold: Hold
    ) -> dict[tuple[str, str], bytes]:
        """Those that exist, by a reply's id and the document's name."""
        return await self._documents(owner, wanted, "", hold)

    async def referred_to(
        self, owner: str, wanted: Collection[tuple[str, str]], hold: Hold
    ) -> dict[tuple[str, str], bytes]:
        """As `documents`, but from an excerpt where there is one. That renews nothing else."""
        found = await self._documents(owner, wanted, _EXCERPT, hold)
        rest = [name for name in wanted if name not in found]
        return found | await self._documents(owner, rest, "", hold)

    async def documents_up_to(
        self, owner: str, reply_id: str, names: Sequence[str], hold: Hold
    ) -> list[list[bytes | None]]:
        """These documents of each reply that leads to one, and of itself. Empty if it is gone."""
        names = [*map(document_field, names)]
        return [
            [*map(reply.get, names)] for reply in await self._chain(owner, reply_id, names, hold)
        ]

    async def through(self, owner: str, reply_id: str, hold: Hold) -> dict[str, Fields]:
        """What an export needs of a reply, and of all before and after it, parents first."""
        if not (ids := await self.use(owner, reply_id)):
            return {}
        ids += await self._store.after(owner, reply_id, MAX_RECORDS + 1 - len(ids))
        if len(ids) > MAX_RECORDS:
            message = f"Over {MAX_RECORDS} replies lead to or follow this one. Name a later one."
            raise ApiError(413, "conversation_too_large", message)
        replies = await self._read(owner, ids, (RECORD, MODEL, SAMPLE, NOTES), hold)
        return dict(zip(ids, replies, strict=True))

    async def annotate(self, owner: str, reply_id: str, note: bytes) -> bool:
        """Whether the reply is there to take it."""
        return await self._store.add_to(owner, reply_id, NOTES, note + b"\n", _MOST_NOTE_BYTES)

    async def is_in(self, owner: str, reply_id: str, namespace: str, hold: Hold) -> bool:
        """Whether the reply is there, and is this model's."""
        if not await self.use(owner, reply_id):
            return False
        (fields,) = await self._read(owner, [reply_id], [MODEL], hold)
        return fields.get(MODEL) == namespace.encode()

    async def delete_from(self, owner: str, reply_id: str, namespace: str, hold: Hold) -> bool:
        """Delete a reply of this model and all that follow it. Says whether it was there."""
        if not await self.is_in(owner, reply_id, namespace, hold):
            return False
        while later := await self._store.after(owner, reply_id, MAX_RECORDS):
            deleted = False
            for each in reversed(later):
                deleted |= await self.delete(owner, each, ())
                await take_turn()
            if not deleted:
                break
        return await self.delete(owner, reply_id, ())

    async def use(self, owner: str, reply_id: str) -> list[str]:
        """Renew a reply and all that lead to it. Gives their ids, or none if it is gone."""
        return await self._store.use(owner, [reply_id]) if _ID.fullmatch(reply_id) else []

    async def delete(self, owner: str, reply_id: str, private: Iterable[str]) -> bool:
        """Whether it was there. The `private` documents go even if later replies need the rest."""
        fields = [*map(document_field, private)]
        if not _ID.fullmatch(reply_id):
            return False
        had_excerpt = await self._store.delete(owner, reply_id + _EXCERPT, ())
        return await self._store.delete(owner, reply_id, fields) or had_excerpt

    async def _documents(
        self, owner: str, wanted: Iterable[tuple[str, str]], suffix: str, hold: Hold
    ) -> dict[tuple[str, str], bytes]:
        ids_by_name: dict[str, list[str]] = {}
        for reply_id, name in wanted:
            await take_turn()
            if _ID.fullmatch(reply_id):
                ids_by_name.setdefault(name, []).append(reply_id + suffix)
        live = {*await self._store.use(owner, [*chain(*ids_by_name.values())])}
        found = {}
        for name, all_ids in ids_by_name.items():
            ids, field = [each for each in all_ids if each in live], document_field(name)
            replies = await self._read(owner, ids, (field, DELETED), hold)
            for reply_id, fields in zip(ids, replies, strict=True):
                if field in fields and DELETED not in fields:
                    found[reply_id.removesuffix(suffix), name] = fields[field]
        return found

    async def _chain(
        self, owner: str, reply_id: str, names: Sequence[str], hold: Hold
    ) -> list[Fields]:
        """All of the chain or none of it, as some may go while it is read."""
        replies = await self._read(owner, await self.use(owner, reply_id), names, hold)
        return replies if all(replies) else []

    async def _read(
        self, owner: str, reply_ids: Sequence[str], names: Sequence[str], hold: Hold
    ) -> list[Fields]:
        """A reply that is gone has no fields."""
        left = _MOST_READ_BYTES

        def hold_within_limit(size: int) -> None:
            nonlocal left
            if (left := left - size) < 0:
                message = f"The stored replies that this needs are over {_MOST_READ_BYTES} bytes."
                raise ApiError(413, "conversation_too_large", message)
            hold(size)

        replies = await self._store.read(owner, reply_ids, (VERSION, *names), hold_within_limit)
        for fields in replies:
            check_version(fields)
        return replies


def of_namespace(replies: Mapping[K, Fields], namespace: str) -> dict[K, Fields]:
    """Those that have a record of one model, as its ids mean nothing to another."""
    wanted = namespace.encode()
    return {key: fields for key, fields in replies.items() if fields.get(MODEL) == wanted}
