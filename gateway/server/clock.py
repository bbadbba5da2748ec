"""One clock for all that times out, so that no stream or token needs a timer.

It blames nobody for the gateway's own delay. A tick that comes late judges nothing, since the
sockets may hold what everyone was waiting for, and its time is not counted against any client.
"""

from __future__ import annotations

import asyncio
import logging
from time import monotonic

from gateway.server.assembly import Gateway
from gateway.settings import Settings

log = logging.getLogger(__name__)

_LATE_SECONDS = 0.5


async def run_clock(gateway: Gateway, settings: Settings) -> None:
    interval = min(1.0, settings.keep_alive / 4, settings.stall_timeout / 4)
    while True:
        before = monotonic()
        await asyncio.sleep(interval)
        now = monotonic()
        try:
            gateway.clients.keep_within_budget()
            for model in gateway.models:
                model.dispatcher.tick()
            if now - before < interval + _LATE_SECONDS:
                gateway.admission.tick(now)
                gateway.resumable.tick(now - before)
                gateway.clients.tick(now - before)
        except Exception:
            log.exception("A periodic check failed.")
