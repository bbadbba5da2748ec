"""Lets open replies finish and reach their clients before the process exits."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from gateway.engines.base import Failure, Fault
from gateway.errors import UnavailableError
from gateway.server.assembly import Gateway

log = logging.getLogger(__name__)

_ERROR_DELIVERY_SECONDS = 1
"""How long the error events of streams that a drain has cut are given to reach their clients."""


class Drain:
    """Refuses new work, waits for the rest until `deadline`, and then ends it with an error."""

    def __init__(self, gateway: Gateway) -> None:
        self.deadline = 0.0
        """By `time.monotonic`. It may be moved while the drain runs."""
        self._gateway = gateway

    async def run(self) -> None:
        gateway = self._gateway
        gateway.admission.draining = True
        await self._release_held()
        await self._wait_for_replies()
        message = "The server shut down before the output was complete."
        gateway.admission.end_all(UnavailableError("shutting_down", message))
        for model in (*gateway.models, *gateway.models.leaving):
            for engine in (*model.pool.ready, *model.pool.leaving):  # What came over a link.
                engine.abort_all(Failure(Fault.UNAVAILABLE, message))
        self.deadline = monotonic() + _ERROR_DELIVERY_SECONDS
        await self._wait_while(
            lambda: gateway.clients.open_requests or gateway.clients.with_undelivered()
        )
        if cut := gateway.clients.close_all():
            log.warning("Reset %d connections whose replies were not delivered in time.", cut)

    async def _release_held(self) -> None:
        """Held requests are run, as a stream that has its headers is not one that SDKs retry.

        Their prefills would slow the running streams, so those first get up to half of the time.
        """
        admission = self._gateway.admission
        dispatchers = [model.dispatcher for model in self._gateway.models]
        halfway = (monotonic() + self.deadline) / 2
        await self._wait_while(
            lambda: (
                monotonic() < halfway
                and 0 < sum(dispatcher.held for dispatcher in dispatchers) < admission.streams
            )
        )
        for dispatcher in dispatchers:
            dispatcher.release_all()

    async def _wait_for_replies(self) -> None:
        gateway = self._gateway
        await self._wait_while(
            lambda: (
                gateway.admission.streams
                or gateway.clients.open_requests
                or gateway.resumable.awaits_readers
            )
        )
        # Only these, or a steady flow of refused requests would always have one in flight.
        behind = gateway.clients.with_undelivered()

        def is_delivering() -> bool:
            behind[:] = gateway.clients.with_undelivered(behind)
            return bool(behind or gateway.clients.open_requests)

        await self._wait_while(is_delivering)

    async def _wait_while(self, condition: Callable[[], object]) -> None:
        while monotonic() < self.deadline and condition():
            await asyncio.sleep(0.05)
