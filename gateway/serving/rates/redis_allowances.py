"""Teams' allowances in Redis or Valkey."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

import msgspec

from gateway.conversations.redis_link import RedisLink
from gateway.serving.rates.entries import Entry, Result

_PREFIX = "tokenwire:rate:"
_decode = msgspec.json.Decoder(list[Result]).decode


class RedisAllowances:
    """It has a connection of its own, so that no request waits behind a long conversation.

    Redis's errors pass as they are. `Counting` logs an outage once, and no client hears of it.
    """

    def __init__(self, url: str) -> None:
        self._link = RedisLink(url)
        self._redis = self._link.redis.client()  # It keeps one connection, which saves a quarter.
        script = resources.files(__package__).joinpath("allowance.lua").read_text()
        self._script = self._redis.register_script(script)

    async def apply(self, entries: Sequence[Entry]) -> list[Result]:
        keys = [_PREFIX + entry.allowance.owner for entry in entries]
        reply = await self._script(keys, [msgspec.json.encode(list(map(_row, entries)))])
        return _decode(reply)

    async def close(self) -> None:
        await self._redis.aclose()
        await self._link.close()


def _row(entry: Entry) -> object:
    allowance = entry.allowance
    costs = (allowance.requests, entry.requests), (allowance.tokens, entry.tokens)
    buckets = [(bucket.limit, bucket.used, cost) for bucket, cost in costs]
    return entry.is_admission, allowance.is_ahead, buckets
