"""Where a conversation's records are kept: a list of bytes under a name, with an idle lifetime."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, Protocol

from gateway.errors import UnavailableError
from gateway.settings import Settings

log = logging.getLogger(__name__)


class Store(Protocol):
    async def read(self, name: str) -> list[bytes]:
        """Also renews the lifetime."""

    async def check_room(self) -> None:
        """Raise if a new conversation must not start."""

    async def append(self, name: str, records: list[bytes]) -> None: ...

    async def delete(self, name: str) -> bool: ...

    async def close(self) -> None: ...


def make_store(settings: Settings) -> Store:
    if "://" in settings.store:
        return RedisStore(settings.store, settings.conversation_timeout)
    return MemoryStore(settings.conversation_bytes, settings.conversation_timeout)


def _full() -> UnavailableError:
    return UnavailableError("store_full", "The conversation store is full. Delete finished ones.")


class MemoryStore:
    """Takes no new conversation beyond three quarters full: the rest is for live ones to grow."""

    _OVERHEAD = 256  # bytes of Python objects around a record

    def __init__(self, capacity: int, lifetime: float) -> None:
        self._capacity = capacity
        self._lifetime = lifetime
        self._size = 0
        self._lists: OrderedDict[str, tuple[float, list[bytes]]] = OrderedDict()
        """Least recently used first."""

    async def read(self, name: str) -> list[bytes]:
        self._expire()
        return [*self._touch(name)] if name in self._lists else []

    async def check_room(self) -> None:
        if self._size >= self._capacity * 0.75:
            raise _full()

    async def append(self, name: str, records: list[bytes]) -> None:
        if self._size + self._cost(records) > self._capacity:
            raise _full()
        self._touch(name).extend(records)
        self._size += self._cost(records)

    async def delete(self, name: str) -> bool:
        self._expire()
        return self._drop(name)

    async def close(self) -> None:
        self._lists.clear()

    def _cost(self, records: list[bytes]) -> int:
        return sum(map(len, records)) + self._OVERHEAD * len(records)

    def _touch(self, name: str) -> list[bytes]:
        _, records = self._lists.pop(name, (0.0, []))
        self._lists[name] = (monotonic(), records)
        return records

    def _drop(self, name: str) -> bool:
        _, records = self._lists.pop(name, (0.0, []))
        self._size -= self._cost(records)
        return bool(records)

    def _expire(self) -> None:
        while self._lists:
            name, (used, _) = next(iter(self._lists.items()))
            if monotonic() - used < self._lifetime:
                break
            self._drop(name)


class RedisStore:
    _PREFIX = "tokenwire:conversation:"

    def __init__(self, url: str, lifetime: int) -> None:
        from redis.asyncio import BlockingConnectionPool, Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff
        from redis.exceptions import ConnectionError

        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=64,
            timeout=3,
            socket_timeout=3,
            socket_connect_timeout=1,
            # Once, for a connection from before the store restarted. A record that is written
            # twice has one id, and so counts once.
            retry=Retry(NoBackoff(), 1, (ConnectionError,)),
        )
        self._redis: Any = Redis.from_pool(pool)
        self._lifetime = lifetime

    async def read(self, name: str) -> list[bytes]:
        key = self._PREFIX + name
        with _translated():
            commands = self._redis.pipeline(transaction=False)
            records, _ = await commands.lrange(key, 0, -1).expire(key, self._lifetime).execute()
        return list(records)

    async def check_room(self) -> None:
        with _translated():
            memory = await self._redis.info("memory")
        if 0 < memory.get("maxmemory", 0) * 0.75 <= memory["used_memory"]:
            raise _full()

    async def append(self, name: str, records: list[bytes]) -> None:
        key = self._PREFIX + name
        with _translated():
            await self._redis.pipeline().rpush(key, *records).expire(key, self._lifetime).execute()

    async def delete(self, name: str) -> bool:
        with _translated():
            return bool(await self._redis.delete(self._PREFIX + name))

    async def close(self) -> None:
        await self._redis.aclose()


@contextmanager
def _translated() -> Iterator[None]:
    from redis.exceptions import OutOfMemoryError, RedisError

    try:
        yield
    except OutOfMemoryError:
        raise _full() from None
    except (RedisError, OSError) as error:
        log.warning("The conversation store failed: %s", error)
        raise UnavailableError("store_down", "The conversation store cannot be reached.") from None
