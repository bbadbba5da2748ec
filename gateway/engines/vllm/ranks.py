"""Notices a data-parallel rank that hangs. The others' output hides it from the pool's checks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

_TICKS = 20


class RankWatch:
    """Asks a rank for a sign of life once it has had requests and been silent for a while.

    Silence is counted in ticks of the event loop, so that a stall of ours counts only once.
    """

    def __init__(self, client: Any, stall_timeout: float, is_loading: Callable[[], bool]) -> None:
        self._is_loading = is_loading
        self._client = client
        self._tick = stall_timeout / _TICKS
        self._silent_ticks = dict.fromkeys(client.get_engine_ranks(), 0)

    def on_step(self, step: Any) -> None:
        self._silent_ticks[step.engine_index] = 0

    def on_end(self, request_id: str) -> None:
        return

    async def until_hung(self) -> int:
        """Return the first rank that has neither stepped nor answered for the whole timeout."""
        client, silent_ticks = self._client, self._silent_ticks
        probes: dict[int, asyncio.Task[None]] = {}
        try:
            while True:
                await asyncio.sleep(self._tick)
                for rank, identity in zip(silent_ticks, client.core_engines, strict=True):
                    if rank in probes and probes[rank].done():  # A paused rank answers too.
                        probes.pop(rank).exception()
                        silent_ticks[rank] = 0
                    is_busy = client.engine_inflight[identity] > 0 and not self._is_loading()
                    silent_ticks[rank] = silent_ticks[rank] + 1 if is_busy else 0
                    if silent_ticks[rank] > _TICKS + 1:
                        return int(rank)
                    if silent_ticks[rank] > 1 and rank not in probes:
                        probes[rank] = asyncio.create_task(client.check_health_generate_async(rank))
        finally:
            for probe in probes.values():
                probe.cancel()
