"""The engines that take work, and the health checks that decide which those are."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Collection
from time import monotonic

from gateway.engines.base import Engine, EngineRequest, Failure, Fault
from gateway.engines.routing import PrefixRouter, RoundRobinRouter
from gateway.settings import Settings

log = logging.getLogger(__name__)

CHECK_INTERVAL = 1.0
_HUNG = Failure(Fault.BROKE, "The engine hung.")


class Pool:
    def __init__(self, settings: Settings) -> None:
        self.ready: list[Engine] = []
        self.leaving: list[Engine] = []
        """Engines that take no new work, but still have streams."""
        self.expected: list[str] = []
        """The names of the engines that should be ready."""
        self._settings = settings
        self._router = PrefixRouter() if settings.routing == "prefix" else RoundRobinRouter()

    @property
    def adapters(self) -> list[str]:
        return sorted({adapter for engine in self.ready for adapter in engine.adapters})

    @property
    def weight_version(self) -> str | None:
        return self.ready[0].weight_version if self.ready else None

    def candidates(
        self, request: EngineRequest, tried: Collection[Engine], weights: str | None
    ) -> list[Engine]:
        return [
            engine
            for engine in self.ready
            if not (engine in tried or engine.exited.done())
            and (request.adapter is None or request.adapter in engine.adapters)
            and engine.has_weights(weights)
        ]

    def choose(self, engines: list[Engine], request: EngineRequest, affinity: str | None) -> Engine:
        if len(self.ready) == 1:
            return engines[0]
        trusted = [engine for engine in engines if not engine.suspect.is_set()]
        return self._router.choose(trusted or engines, request, affinity)

    async def serve(self, engine: Engine) -> None:
        """Give `engine` work until it fails a health check, or this call is cancelled."""
        if not await self._check(engine, is_new=True):
            return
        log.info("Engine %s is in the pool.", engine.name)
        self.ready.append(engine)
        engine.exited.add_done_callback(lambda _: engine.suspect.set())
        try:
            while True:
                engine.suspect.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(engine.suspect.wait(), CHECK_INTERVAL)
                    await asyncio.sleep(0.05)  # One check for all the streams that failed together.
                if not await self._check(engine):
                    log.warning("Engine %s is out of the pool.", engine.name)
                    return
        finally:
            self.ready.remove(engine)

    async def see_out(self, engine: Engine) -> None:
        """Close an engine once its streams have ended. Until then it may still hang."""
        self.leaving.append(engine)
        try:
            while engine.load:
                await self._check(engine)
                await asyncio.sleep(CHECK_INTERVAL)
        finally:
            self.leaving.remove(engine)
            await engine.close()

    async def _check(self, engine: Engine, *, is_new: bool = False) -> bool:
        """A queued request or a long prefill is silent too, so silence alone is never a hang."""
        settings = self._settings
        try:
            healthy = await _unless_hung(engine, engine.is_healthy(), settings.health_timeout)
            if is_new or engine.silence > CHECK_INTERVAL:
                await _unless_hung(engine, engine.wait_for_step(), settings.stall_timeout)
            return healthy and not engine.exited.done()
        except HungError:
            pass
        except Exception:
            # An engine that is draining may have stopped listening, and still be sending.
            if engine.silence < settings.stall_timeout:
                return False
        log.warning("Engine %s hung with %d streams.", engine.name, engine.load)
        engine.suspect.set()
        engine.abort_all(_HUNG)
        return False


class HungError(Exception):
    pass


async def _unless_hung(engine: Engine, probe: Awaitable[bool | None], timeout: float) -> bool:
    """The probe's answer. An engine that is too busy to answer, but sends tokens, is healthy."""
    started = monotonic()
    try:
        async with asyncio.timeout(timeout):
            return bool(await probe)
    except TimeoutError:
        if engine.last_output > started + timeout / 2:
            return True
        raise HungError from None
