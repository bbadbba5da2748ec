"""The connections to a Redis or Valkey, and what its failures mean to a client."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gateway.conversations.stores import StoreDownError, store_full
from gateway.errors import UnavailableError

log = logging.getLogger(__name__)

PREFIX = "tokenwire:conversation:"
_ANSWER_SECONDS = 3
"""Seconds that we wait for an answer."""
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
    """One pool of connections. Make each call to `redis` inside `as_api_errors`."""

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

    async def memory(self) -> tuple[int, int]:
        """What Redis uses, and what it may use. Managed ones often deny or remove `INFO`."""
        with as_api_errors():
            try:
                memory = await self.redis.info("memory")
            except exceptions.ResponseError:
                memory = {}
        return memory.get("used_memory", 0), memory.get("maxmemory", 0)


@contextmanager
def as_api_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.OutOfMemoryError:
        raise RedisFullError from None
    except (exceptions.RedisError, OSError) as error:
        if isinstance(error, _CLUSTER) and not isinstance(error, _STALE):
            message = "--store names a Redis in cluster mode, which is not supported."
            log.error("%s Use one with cluster mode off.", message)
            raise UnavailableError("store_unsupported", message) from None
        log.warning("The conversation store failed: %s", error)
        raise StoreDownError from None
