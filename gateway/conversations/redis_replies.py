"""Stored replies in a Redis or Valkey. `redis_replies.lua` is the other half."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterator,
    Mapping,
    Sequence,
)
from io import BytesIO
from itertools import chain, islice
from typing import Any, TypeVar

from gateway.caller import Hold
from gateway.conversations.redis_heirs import HEIR_SECONDS, LoneKeys, script_beside
from gateway.conversations.redis_link import PREFIX, RedisFullError, RedisLink, literal
from gateway.conversations.reply_stores import (
    MAX_CHAIN,
    Fields,
    cost_of,
    field_too_large,
    room_for_replies,
)
from gateway.conversations.stores import StoreDownError, StoreLimits
from gateway.pacing import take_turn

T = TypeVar("T")

_FILLED = 0.9
"""Replies stop at this part of `maxmemory`, so that a conversation seldom has to evict any."""
_FIRST_EVICTION = 64 << 10
_IDS_PER_CALL = 512
_MOVING = b"moving!"


class RedisReplies:
    """A `ReplyStore` in which each reply is one Redis hash."""

    def __init__(
        self, link: RedisLink, limits: StoreLimits, outcomes: Counter[str], lone: LoneKeys
    ) -> None:
        self._lone = lone
        self._link = link
        self._script = link.redis.register_script(script_beside(__file__))
        self._limits = limits
        self._outcomes = outcomes

    async def put(self, owner: str, reply_id: str, parent: str, fields: Fields) -> bool:
        if self._link.is_hung:  # Storing is the default, so every reply would wait for it.
            raise StoreDownError
        used, maxmemory = await self._link.memory()
        capacity, cost = maxmemory or self._limits.capacity, cost_of(fields)
        most = room_for_replies(capacity, capacity)
        if cost * 2 > most:  # Only to send it could fill Redis.
            return False
        unused = int(maxmemory * _FILLED) - used if maxmemory else capacity
        terms = (reply_id, parent, cost, most, unused, MAX_CHAIN)
        pairs = [each for name, data in fields.items() for each in (name.encode(), data)]
        try:
            is_kept, evicted = await self.making_room(
                lambda: self._run("put", owner, *terms, *pairs)
            )
        except RedisFullError:
            return False
        self._outcomes["evicted"] += evicted
        return bool(is_kept)

    async def use(self, owner: str, reply_ids: Sequence[str]) -> list[str]:
        found: list[str] = []
        for start in range(0, len(reply_ids), _IDS_PER_CALL):
            found += _ids(await self._run("use", owner, *reply_ids[start : start + _IDS_PER_CALL]))
        return [*dict.fromkeys(found)]

    async def read(
        self, owner: str, reply_ids: Sequence[str], names: Sequence[str], hold: Hold
    ) -> list[Fields]:
        found: list[Fields] = []
        while ids := reply_ids[len(found) : len(found) + _IDS_PER_CALL]:
            page = await self._run("read", owner, " ".join(ids), *names)
            hold(len(page))
            found += _unpacked(page, names)
            await take_turn()
        return found

    async def after(self, owner: str, reply_id: str, most: int) -> list[str]:
        return _ids(await self._run("after", owner, reply_id, most))

    async def add_to(self, owner: str, reply_id: str, name: str, data: bytes, most: int) -> bool:
        outcome = await self.making_room(
            lambda: self._run("add_to", owner, reply_id, name, data, most)
        )
        if outcome == b"too_large":
            raise field_too_large(name, most)
        return bool(outcome == b"ok")

    async def firsts(self, namespace: str, prefix: str) -> AsyncIterator[list[tuple[str, str]]]:
        async for names in self._link.scan(f"reply:*:{literal(prefix)}*"):
            by_owner = defaultdict[str, list[str]](list)
            for name in names:
                _, owner, reply_id = name.split(":", 2)
                by_owner[owner].append(reply_id)
            for owner, ids in by_owner.items():
                found = _ids(await self._run("firsts", owner, namespace, " ".join(ids)))
                yield [(reply_id, owner) for reply_id in found]

    async def delete(self, owner: str, reply_id: str, private: Collection[str]) -> bool:
        return bool(await self._run("delete", owner, reply_id, *private))

    async def hand_over(self, heirs: Mapping[str, str]) -> None:
        """As `Store.hand_over`."""
        pairs = iter(heirs.items())
        while batch := [*islice(pairs, _IDS_PER_CALL)]:
            for key in _ids(await self._run("name_heirs", "", HEIR_SECONDS, *chain(*batch))):
                await self._run("pass_on", key, heirs[key])

    async def most_memory(self) -> int:
        """How much of Redis's memory may be replies. Its allocator adds up to a quarter."""
        return int(await self._run("cost", "")) * 5 // 4

    async def making_room(self, write: Callable[[], Awaitable[T]]) -> T:
        """Evict replies for as long as Redis is too full for `write`, and has any."""
        size = _FIRST_EVICTION
        while True:
            try:
                return await write()
            except RedisFullError:
                if not (evicted := await self._run("evict", "", size)):
                    raise
            self._outcomes["evicted"] += evicted
            size *= 2

    async def _run(self, operation: str, owner: str, *arguments: str | bytes | int) -> Any:
        # A cluster refuses these two keys together, which tells it from a single Redis.
        keys = [f"{PREFIX}reply-owners", f"{PREFIX}reply-clock"]
        answer = _MOVING
        while answer == _MOVING:  # Each such call has given the owner's team some of its replies.
            alone_for = self._lone.milliseconds(owner)
            start = (operation, PREFIX, self._limits.lifetime, owner, alone_for)
            with self._link.calling():
                answer = await self._script(keys, [*start, *arguments])
        return answer


def _unpacked(page: bytes, names: Sequence[str]) -> Iterator[Fields]:
    """Each field is its length and then its bytes. One that is missing has the length -1."""
    stream = BytesIO(page)
    while stream.tell() < len(page):
        fields = {}
        for name in names:
            if (length := int.from_bytes(stream.read(4), "little", signed=True)) >= 0:
                fields[name] = stream.read(length)
        yield fields


def _ids(joined: bytes) -> list[str]:
    return joined.decode().split()
