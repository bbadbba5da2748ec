"""Sums up a pool's engines for a gateway that sees them as one."""

from __future__ import annotations

from gateway.engines.base import Engine
from gateway.engines.link_messages import PoolState
from gateway.scheduling.pool import Pool


class StateReader:
    """Its count of cache resets only grows, as engines join and leave."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._seen: dict[Engine, int] = {}
        self._resets = 0

    def read(self) -> PoolState:
        ready, seen = self._pool.ready, self._seen
        self._seen = {engine: engine.cache_resets for engine in ready}
        self._resets += any(seen.get(key, count) != count for key, count in self._seen.items())
        modes = {engine.logprobs_mode for engine in ready}
        return PoolState(
            is_paused=self._pool.is_paused,
            may_be_frozen=any(engine.may_be_frozen for engine in ready),
            cache_resets=self._resets,
            logprobs_mode=modes.pop() if len(modes) == 1 else None,
        )
