"""A timeout that does not count the gateway's own lag."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TICK = 0.25
_FEWEST_TICKS = 4


@asynccontextmanager
async def fair_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but time in which the event loop did not run is not counted.

    After a stall, timers fire before sockets are read, so a plain timeout would blame a peer whose
    answer has long arrived. This one counts short ticks, and a stall of any length is one tick.
    """
    loop = asyncio.get_running_loop()
    ticks = max(_FEWEST_TICKS, math.ceil(seconds / _TICK))
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / ticks, tick, left - 1)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds / ticks, tick, ticks - 1)
        try:
            yield
        finally:
            timer.cancel()
