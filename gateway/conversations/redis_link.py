"""The connections to a Redis or Valkey, and what its failures mean to a client."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gateway.conversations.reply_stores import LISTED_AT_ONCE
from gateway.conversations.stores import StoreDownError, store_full
from gateway.errors import UnavailableError

log = logging.getLogger(__name__)

PREFIX = "tokenwire:conversation:"
_ANSWER_SECONDS = 3
"""Seconds that we wait for an answer."""
_HUNG_SECONDS = 0.5
"""A failure after this much silence is a timeout, and not a refusal."""
# After these the connection is closed, and the call is made once more on a new one. A restart
# gives the first. A failover behind one address leaves our connections with a replica.
_STALE = (exceptions.ConnectionError, exceptions.ReadOnlyError, exceptions.MasterDownError)
_CLUSTER = (exceptions.ClusterCrossSlotError, exceptions.ClusterDownError, exceptions.AskError)


class RedisFullError(UnavailableError):
    """Redis is at its `maxmemory`, and wrote nothing."""

    def __init__(self) -> None:
        full = store_full()
        super().__init__(full.code, full.message)


class RedisLink:
    """One pool of connections. Make each call to `redis` inside `calling`."""

    def __init__(self, url: str) -> None:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=64,
            timeout=_ANSWER_SECONDS,
            socket_timeout=_ANSWER_SECONDS,
            socket_connect_timeout=1,
            retry=Retry(NoBackoff(), 1, _STALE),
        )
        self.redis: Any = Redis.from_pool(pool)
        self.is_hung = False
        """The last call was slow to fail. Work that can do without Redis should not wait for it."""
        self._answered = 0.0
        self._probing: asyncio.Task[None] | None = None

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Turns Redis's errors into the API's, and notes whether it hangs."""
        started = monotonic()
        try:
            yield
        except (exceptions.RedisError, OSError) as error:
            silence = monotonic() - max(started, self._answered)
            self.is_hung = silence > _HUNG_SECONDS and not isinstance(
                error, exceptions.ResponseError
            )
            if self.is_hung and (self._probing is None or self._probing.done()):
                self._probing = asyncio.create_task(self._probe())
            raise _api_error(error) from None
        self.is_hung, self._answered = False, monotonic()

    async def memory(self) -> tuple[int, int]:
        """What Redis uses, and what it may use. Managed ones often deny or remove `INFO`."""
        with self.calling():
            try:
                memory = await self.redis.info("memory")
            except exceptions.ResponseError:
                memory = {}
        return memory.get("used_memory", 0), memory.get("maxmemory", 0)

    async def scan(self, pattern: str) -> AsyncIterator[list[str]]:
        """Our keys that match, without `PREFIX`. Each call has Redis look at only a few."""
        cursor = None
        while cursor != 0:
            with self.calling():
                cursor, keys = await self.redis.scan(cursor or 0, PREFIX + pattern, LISTED_AT_ONCE)
            yield [key[len(PREFIX) :].decode(errors="replace") for key in keys]

    async def close(self) -> None:
        if self._probing:
            self._probing.cancel()
            await asyncio.wait([self._probing])
        await self.redis.aclose()

    async def _probe(self) -> None:
        """One call always waits, so that we hear at once when Redis is back."""
        while self.is_hung:
            with suppress(UnavailableError), self.calling():
                await self.redis.ping()


def literal(text: str) -> str:
    """The part of a `scan` pattern that matches only `text`."""
    return re.sub(r"[\\*?\[\]]", r"\\\g<0>", text)


def _api_error(error: Exception) -> UnavailableError:
    if isinstance(error, exceptions.OutOfMemoryError):
        return RedisFullError()
    if isinstance(error, _CLUSTER) and not isinstance(error, _STALE):
        message = "--store names a Redis in cluster mode, which is not supported."
        log.error("%s Use one with cluster mode off.", message)
        return UnavailableError("store_unsupported", message)
    log.warning("The conversation store failed: %s", error)
    return StoreDownError()
