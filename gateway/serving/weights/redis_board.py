"""The record of the weights, and the lock on the engines, in a Redis or Valkey."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import msgspec

from gateway.conversations.redis_link import RedisLink
from gateway.conversations.stores import StoreDownError
from gateway.errors import UnavailableError
from gateway.serving.weights.board import Board, Wanted

LOCK_SECONDS = 10.0
"""How long a dead replica's lock lasts."""
_RETRY_SECONDS = 0.05

# After a first write that it cannot refuse, even a full Redis takes a script's others.
_DESPITE_FULL = 'redis.call("DEL", KEYS[1] .. ":none")'
_SYNC = f"""
if tonumber(ARGV[1]) > tonumber(redis.call("HGET", KEYS[1], "serial") or 0) then
  {_DESPITE_FULL}
  redis.call("HSET", KEYS[1], "serial", ARGV[1], "record", ARGV[2])
end
redis.call("EXPIRE", KEYS[1], ARGV[3])
return redis.call("HGET", KEYS[1], "record")
"""
_HOLD = f"""
if (redis.call("GET", KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
{_DESPITE_FULL}
redis.call("SET", KEYS[1], ARGV[1], "PX", ARGV[2])
return 1
"""
_RELEASE = 'if redis.call("GET", KEYS[1]) == ARGV[1] then redis.call("DEL", KEYS[1]) end'


class RedisBoard(Board):
    """Each replica keeps a copy of the record, and puts it back if the store has lost it."""

    def __init__(self, url: str, name: str, lifetime: int) -> None:
        """Gateways with the same `name` share the record, which outlives them by `lifetime`."""
        super().__init__()
        self._link = link = RedisLink(url)
        self._key = f"tokenwire:weights:{name}"
        self._lock_key = f"{self._key}:lock"
        self._lifetime = lifetime
        self._sync, self._hold, self._release = map(
            link.redis.register_script, (_SYNC, _HOLD, _RELEASE)
        )

    async def sync(self) -> None:
        with suppress(UnavailableError), self._calling():
            ours = self.wanted
            values = [ours.serial, msgspec.json.encode(ours), self._lifetime]
            record = await self._sync([self._key], values)
            if record and self.wanted is ours:
                self.wanted = msgspec.json.decode(record, type=Wanted)

    @asynccontextmanager
    async def locked(self, *, needs_store: bool = False) -> AsyncIterator[None]:
        holder = secrets.token_hex(8)
        async with super().locked():
            try:
                while not await self._try_to_hold(holder):
                    await asyncio.sleep(_RETRY_SECONDS)
            except UnavailableError:
                if needs_store:
                    raise
            holding = asyncio.create_task(self._keep_holding(holder))
            try:
                await self.sync()
                yield
            finally:
                holding.cancel()
                await asyncio.wait([holding])
                with suppress(UnavailableError), self._calling():
                    await self._release([self._lock_key], [holder])

    async def close(self) -> None:
        await self._link.close()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """A pause or a joining engine must not wait for a store that hangs."""
        if self._link.is_hung:
            raise StoreDownError
        task = asyncio.current_task()
        assert task is not None
        cancels = task.cancelling()
        try:
            with self._link.calling():
                yield
        finally:
            # On Python 3.11 the library may swallow one, and we would hold the lock for ever.
            if task.cancelling() > cancels:
                raise asyncio.CancelledError

    async def _try_to_hold(self, holder: str) -> bool:
        with self._calling():
            return bool(await self._hold([self._lock_key], [holder, int(1000 * LOCK_SECONDS)]))

    async def _keep_holding(self, holder: str) -> None:
        while True:
            await asyncio.sleep(LOCK_SECONDS / 5)
            with suppress(UnavailableError):
                await self._try_to_hold(holder)
