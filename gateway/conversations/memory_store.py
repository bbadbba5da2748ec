"""Conversations in this process's memory."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from time import monotonic

import msgspec

from gateway.caller import Hold
from gateway.conversations.leases import Leases
from gateway.conversations.memory_replies import MemoryReplies
from gateway.conversations.namespaces import Namespaces
from gateway.conversations.reply_stores import LISTED_AT_ONCE, room_for_replies
from gateway.conversations.stores import (
    OVERHEAD,
    ROOM_FOR_NEW,
    Seen,
    StoreLimits,
    fixed_cost,
    gone,
    matching,
    owner_of,
    share_full,
    start_of,
    store_full,
    with_owner,
)
from gateway.pacing import take_turn


class _RecordList(msgspec.Struct, gc=False):
    """One conversation. Its records are a tuple, which the collector skips and readers share."""

    records: tuple[bytes, ...] = ()
    size: int = 0
    cost: int = 0
    used: float = 0.0

    def still_has(self, seen: Seen) -> bool:
        records = self.records
        return len(records) >= seen.count and start_of(records[seen.count - 1]) == seen.last


class MemoryStore:
    """A `Store` for one replica. It evicts no conversation."""

    def __init__(self, limits: StoreLimits, reply_outcomes: Counter[str]) -> None:
        self.leases = Leases()
        self.namespaces = Namespaces()
        self.replies = MemoryReplies(self._room_for_replies, limits.lifetime, reply_outcomes)
        self._limits = limits
        self._cost = 0
        self._cost_by_owner: Counter[str] = Counter()
        self._lists: OrderedDict[str, _RecordList] = OrderedDict()
        """Least recently used first."""
        self._heirs: dict[str, str] = {}

    async def read(self, name: str, hold: Hold) -> Sequence[bytes]:
        stored = await self._use(name)
        hold(stored.size)
        return stored.records

    async def read_heads(self, name: str, hold: Hold) -> tuple[Sequence[bytes], Seen]:
        stored = await self._use(name)
        records = stored.records  # They are shared, so that whole ones cost no more than heads.
        return records, Seen(len(records), stored.size, start_of(records[-1]) if records else b"")

    async def read_ids(
        self, name: str, places: Sequence[int], seen: Seen, hold: Hold
    ) -> Sequence[bytes]:
        _, stored = await self._find(name)
        if not stored.still_has(seen):
            raise gone()
        records = [stored.records[place] for place in places]
        hold(sum(map(len, records)))
        return records

    async def renew(self, name: str) -> bool:
        return bool((await self._use(name)).records)

    async def names(self, namespace: str, prefix: str) -> AsyncIterator[list[tuple[str, str]]]:
        await self._drop_expired()
        names = [*dict.keys(self._lists)]  # An OrderedDict's own iterator is far slower.
        for start in range(0, len(names), LISTED_AT_ONCE):
            yield matching(names[start : start + LISTED_AT_ONCE], namespace, prefix)

    async def check_room(self, name: str) -> None:
        self._check_cost(name, 0, ROOM_FOR_NEW)

    async def append(self, name: str, records: list[bytes], seen: Seen, *, extends: bool) -> None:
        name, stored = await self._find(name)
        count, size = len(stored.records), sum(map(len, records))
        if extends and not stored.still_has(seen):
            raise gone()
        self._limits.check_conversation(count + len(records), stored.size + size)
        self._check_cost(name, _cost_of(name, stored, records), 1)
        self._add(name, stored, records)
        await self.replies.trim()

    async def force(self, name: str, record: bytes) -> None:
        name, stored = await self._find(name)
        self._add(name, stored, [record])

    async def delete(self, name: str) -> bool:
        name, stored = await self._find(name)
        if stored.records:
            self._drop(name)
        return bool(stored.records)

    async def hand_over(self, heirs: Mapping[str, str]) -> None:
        self._heirs |= heirs
        self.replies.hand_over(heirs)
        for name in [*dict.keys(self._lists)]:
            if owner_of(name) in heirs:
                await self._find(name)
            await take_turn()

    async def pass_on(self, name: str, heir: str) -> bool:
        await self._drop_expired()
        return self._pass_on(name, heir) == name

    def stand_alone(self, keys: Collection[str]) -> None:
        for key in keys:
            self._heirs.pop(key, None)
            self.replies.stand_alone(key)

    async def forget_heirs(self, keys: Collection[str]) -> None:
        """There is no other replica."""

    async def close(self) -> None:
        self._lists.clear()

    async def _room_for_replies(self) -> int:
        await self._drop_expired()
        return room_for_replies(self._limits.capacity, self._limits.capacity - self._cost)

    def _check_cost(self, name: str, more: int, part: float) -> None:
        capacity = self._limits.capacity
        if self._cost + more > capacity * part:
            raise store_full()
        if self._cost_by_owner[owner_of(name)] + more > self._limits.team_bytes(capacity) * part:
            raise share_full()

    def _add(self, name: str, stored: _RecordList, records: list[bytes]) -> None:
        cost = _cost_of(name, stored, records)
        stored.records += tuple(records)
        stored.size += sum(map(len, records))
        stored.cost += cost
        self._charge(name, cost)
        self._touch(name, stored)

    def _charge(self, name: str, cost: int) -> None:
        self._cost += cost
        self._cost_by_owner[owner_of(name)] += cost

    def _touch(self, name: str, stored: _RecordList) -> None:
        stored.used = monotonic()
        self._lists[name] = stored
        self._lists.move_to_end(name)

    def _drop(self, name: str) -> None:
        self._charge(name, -self._lists.pop(name).cost)

    async def _use(self, name: str) -> _RecordList:
        name, stored = await self._find(name)
        if stored.records:
            self._touch(name, stored)
        return stored

    async def _find(self, name: str) -> tuple[str, _RecordList]:
        """Also gives the name that the list has now."""
        await self._drop_expired()
        if heir := self._heirs.get(owner_of(name)):
            name = self._pass_on(name, heir)
        return name, self._lists.get(name) or _RecordList()

    def _pass_on(self, name: str, heir: str) -> str:
        new_name = with_owner(name, heir)
        if stored := self._lists.get(name):
            if new_name in self._lists:
                return name
            self._drop(name)
            self._charge(new_name, stored.cost)
            self._touch(new_name, stored)
        return new_name

    async def _drop_expired(self) -> None:
        """After a quiet hour that may be the whole store."""
        while self._lists:
            oldest = next(iter(self._lists))
            if monotonic() - self._lists[oldest].used < self._limits.lifetime:
                break
            self._drop(oldest)
            await take_turn()


def _cost_of(name: str, stored: _RecordList, records: list[bytes]) -> int:
    cost = sum(map(len, records)) + OVERHEAD * len(records)
    return cost if stored.records else cost + fixed_cost(name)
