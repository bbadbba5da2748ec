"""Leases in a Redis or Valkey. Each is a key that expires, and its value is its state."""

from __future__ import annotations

from collections.abc import Sequence

from gateway.conversations.leases import LEASE_SECONDS, Leases, LeaseState
from gateway.conversations.redis_link import PREFIX, RedisLink

_NAMES_PER_CALL = 512
# After a first write that it cannot refuse, even a full Redis takes a script's others.
_SET = """
redis.call("DEL", KEYS[1] .. ":none")
redis.call("SET", KEYS[1], unpack(ARGV))
"""
_RENEW = """
local states = {}
for index, key in ipairs(KEYS) do
  states[index] = redis.call("GET", key) or "lapsed"
  redis.call("EXPIRE", key, ARGV[1])
end
return states
"""


class RedisLeases(Leases):
    """`Leases` that all replicas of one Redis see."""

    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self._set = link.redis.register_script(_SET)
        self._renew = link.redis.register_script(_RENEW)

    async def take(self, name: str) -> None:
        with self._link.calling():
            await self._set([_key(name)], ["held", "EX", LEASE_SECONDS])

    async def renew(self, names: Sequence[str]) -> list[LeaseState]:
        states = []
        with self._link.calling():
            for start in range(0, len(names), _NAMES_PER_CALL):
                keys = [*map(_key, names[start : start + _NAMES_PER_CALL])]
                states += await self._renew(keys, [LEASE_SECONDS])
        return [state.decode() for state in states]

    async def release(self, name: str) -> None:
        with self._link.calling():
            await self._link.redis.delete(_key(name))

    async def is_held(self, name: str) -> bool:
        with self._link.calling():
            return bool(await self._link.redis.exists(_key(name)))

    async def cancel(self, name: str) -> None:
        with self._link.calling():
            await self._set([_key(name)], ["cancelled", "XX", "KEEPTTL"])


def _key(name: str) -> str:
    return f"{PREFIX}lease:{name}"
