"""Conversations in a Redis or Valkey that replicas share. `redis_store.lua` is the other half."""

from __future__ import annotations

import asyncio
import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from itertools import islice
from time import monotonic, time
from typing import Any

import msgspec

from gateway.caller import Hold
from gateway.conversations.redis_heads import KnownHeads
from gateway.conversations.redis_heirs import LoneKeys, script_beside
from gateway.conversations.redis_leases import RedisLeases
from gateway.conversations.redis_link import PREFIX, RedisLink, literal
from gateway.conversations.redis_namespaces import RedisNamespaces
from gateway.conversations.redis_replies import RedisReplies
from gateway.conversations.stores import (
    MAX_RECORDS,
    OVERHEAD,
    ROOM_FOR_NEW,
    Seen,
    StoreDownError,
    StoreLimits,
    fixed_cost,
    gone,
    matching,
    owner_of,
    share_full,
    start_of,
    store_full,
)
from gateway.pacing import take_turn

log = logging.getLogger(__name__)

_WRITE_SECONDS = 2
"""Seconds after which Redis refuses a write: sooner than we give up, and tell the client so."""
_PLACES_PER_CALL = 1024
_MOVED_AT_ONCE = 16
_OWNED = re.compile(r"(?:[0-9a-f]{64})?:")
"""How a list's name starts, and that of no other key."""


class RedisStore:
    """A `Store` in which each conversation is one Redis list."""

    def __init__(
        self,
        url: str,
        limits: StoreLimits,
        reply_outcomes: Counter[str],
    ) -> None:
        self.link = RedisLink(url)
        self.leases = RedisLeases(self.link)
        self.namespaces = RedisNamespaces(self.link, limits.lifetime)
        self._heads = KnownHeads()
        self._lone = LoneKeys()
        self.replies = RedisReplies(self.link, limits, reply_outcomes, self._lone)
        self._script = self.link.redis.register_script(script_beside(__file__))
        self._limits = limits
        self._maxmemory: int | None = None
        """0 if Redis has none, or will not say. None until it is asked."""
        self._clock_offset = time() - monotonic()
        """Redis's clock less ours, as of its last answer. An answer's delay makes it too small."""

    async def read(self, name: str, hold: Hold) -> Sequence[bytes]:
        return (await self._read_on(name, "whole", Seen(), hold) or ([], Seen()))[0]

    async def read_heads(self, name: str, hold: Hold) -> tuple[Sequence[bytes], Seen]:
        heads, seen = self._heads.get(name)
        if (found := await self._read_on(name, "heads", seen, hold)) is None:
            heads, found = (), await self._read_on(name, "heads", Seen(), hold)
        more, seen = found or ([], Seen())
        heads += tuple(more)
        self._heads.set(name, heads, seen)
        return heads, seen

    async def read_ids(
        self, name: str, places: Sequence[int], seen: Seen, hold: Hold
    ) -> Sequence[bytes]:
        records: list[bytes] = []
        try:
            while wanted := places[len(records) : len(records) + _PLACES_PER_CALL]:
                listed = msgspec.json.encode(wanted)
                outcome, page = await self._run(name, "read_ids", seen.count, seen.last, listed)
                if outcome == "gone":
                    raise gone()
                hold(sum(map(len, page)))
                records += page
                await take_turn()
        except BaseException:
            records = page = []  # Or the traceback would keep them, outside the memory budget.
            raise
        return records

    async def renew(self, name: str) -> bool:
        outcome, _ = await self._run(name, "renew")
        return outcome == "ok"

    async def names(self, namespace: str, prefix: str) -> AsyncIterator[list[tuple[str, str]]]:
        async for names in self.link.scan(f"*:{literal(namespace)}:{literal(prefix)}*"):
            yield matching(filter(_OWNED.match, names), namespace, prefix)

    async def check_room(self, name: str) -> None:
        used, self._maxmemory = await self.link.memory()
        limit = self._maxmemory * ROOM_FOR_NEW
        if 0 < limit <= used and limit <= used - await self.replies.most_memory():
            raise store_full()
        if share := await self._share():
            outcome, _ = await self._run(name, "check_share", int(share * ROOM_FOR_NEW))
            if outcome != "ok":
                raise share_full()

    async def append(self, name: str, records: list[bytes], seen: Seen, *, extends: bool) -> None:
        terms = {
            "count": seen.count,
            "size": seen.size,
            "extends": extends,
            "max_count": MAX_RECORDS,
            "max_size": self._limits.conversation_bytes,
            "share": await self._share(),
            "overhead": OVERHEAD,
            "fixed_cost": fixed_cost(name),
        }
        arguments = [msgspec.json.encode(terms), seen.last, start_of(records[0]), *records]
        outcome = await self.replies.making_room(lambda: self._write(name, "append", *arguments))
        refusals = {"gone": gone, "too_large": self._limits.too_large, "share_full": share_full}
        if outcome != "ok":
            raise refusals[outcome]()

    async def force(self, name: str, record: bytes) -> None:
        await self._run(name, "force", record)

    async def delete(self, name: str) -> bool:
        self._heads.forget(name)
        return await self._write(name, "delete") == "ok"

    async def hand_over(self, heirs: Mapping[str, str]) -> None:
        await self.replies.hand_over(heirs)  # It also names the heirs, for both scripts.
        async for names in self.link.scan("?" * 64 + ":*"):
            owned = (name for name in names if owner_of(name) in heirs)
            while batch := [*islice(owned, _MOVED_AT_ONCE)]:
                await asyncio.gather(*(self.pass_on(name, heirs[owner_of(name)]) for name in batch))

    async def pass_on(self, name: str, heir: str) -> bool:
        outcome, _ = await self._run(name, "pass_on", heir)
        return outcome == "stays"

    def stand_alone(self, keys: Collection[str]) -> None:
        self._lone.add(keys)

    async def forget_heirs(self, keys: Collection[str]) -> None:
        with self.link.calling():
            await self.link.redis.delete(*(f"{PREFIX}heir:{key}" for key in keys))

    async def close(self) -> None:
        await self.namespaces.close()
        await self.link.close()

    async def _read_on(
        self, name: str, part: str, seen: Seen, hold: Hold
    ) -> tuple[list[bytes], Seen] | None:
        """That part of each record after those that were seen, or None if those are gone."""
        records: list[bytes] = []
        try:
            while True:
                outcome, page = await self._run(name, "read", seen.count, seen.last, part)
                if outcome == "gone":
                    return None
                page, size = page
                hold(sum(map(len, page)))
                if page:
                    seen = Seen(seen.count + len(page), seen.size + size, start_of(page[-1]))
                records += page
                if outcome != "more":
                    return records, seen
                await take_turn()
        except BaseException:
            records = page = []  # Or the traceback would keep them, outside the memory budget.
            raise

    async def _share(self) -> int:
        """The bytes that one team may keep, or 0 if it is the only team."""
        if not self._limits.has_several_teams:
            return 0
        if self._maxmemory is None:
            _, self._maxmemory = await self.link.memory()
        return self._limits.team_bytes(self._maxmemory or self._limits.capacity)

    async def _write(self, name: str, operation: str, *arguments: bytes) -> str:
        """A write that reaches Redis late does nothing. If we hear of that, we send it anew."""
        for _ in range(2):
            deadline = int((monotonic() + self._clock_offset + _WRITE_SECONDS) * 1000)
            outcome, _page = await self._run(name, operation, deadline, *arguments)
            if outcome != "late":
                return outcome
        log.warning("The conversation store took over %d seconds to get a write.", _WRITE_SECONDS)
        raise StoreDownError

    async def _run(
        self, name: str, operation: str, *arguments: bytes | int | str
    ) -> tuple[str, list[Any]]:
        owner = owner_of(name)
        keys = [PREFIX + name, f"{PREFIX}costs:{owner}", f"{PREFIX}expiries:{owner}"]
        with self.link.calling():
            now, outcome, *page = await self._script(
                keys, [operation, self._limits.lifetime, self._lone.milliseconds(owner), *arguments]
            )
        self._clock_offset = now / 1000 - monotonic()
        return outcome.decode(), page[0] if page else []
