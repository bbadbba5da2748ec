"""Asks the engines for their adapters when a request has a name that no model has."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable

from gateway.engines.base import Engine

_GAP_SECONDS = 1.0
_BURST = 8


class AdapterSearch:
    """Any client can cause a search, so those that wait together share one, and they are paced.

    A few may follow each other at once. After those, each engine gets one question a second.
    """

    def __init__(self) -> None:
        self._next: asyncio.Task[None] | None = None
        self._paid_until = 0.0

    async def run(self, engines: Callable[[], Iterable[Engine]]) -> None:
        """Return once the engines have answered a question that came after this call."""
        self._next = self._next or asyncio.create_task(self._ask(engines))
        await asyncio.shield(self._next)

    async def _ask(self, engines: Callable[[], Iterable[Engine]]) -> None:
        now = asyncio.get_running_loop().time()
        self._paid_until = max(self._paid_until, now) + _GAP_SECONDS
        await asyncio.sleep(self._paid_until - _BURST * _GAP_SECONDS - now)
        self._next = None
        await asyncio.gather(*(engine.refresh_adapters() for engine in engines()))
