"""Checks each engine's health, and so decides which engines a pool has."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import logging
from collections.abc import Awaitable, Callable
from time import monotonic

from gateway.engines.base import Engine, Failure, Fault
from gateway.engines.shortage import is_own_shortage
from gateway.engines.timing import fair_timeout
from gateway.serving.weights.keeper import Keeper

log = logging.getLogger(__name__)

CHECK_INTERVAL = 1.0
_IDLE_INTERVAL = 10.0
_PAUSED_FACTOR = 10  # A paused engine's scheduler does not answer while it loads new weights.
_HUNG = Failure(Fault.BROKE, "The engine hung.")


class _Verdict(enum.Enum):
    HEALTHY = enum.auto()
    FAILED = enum.auto()
    UNKNOWN = enum.auto()
    """The gateway lacked the means to ask."""


class HealthChecks:
    """Gives one pool's keeper the engines that answer, and takes back those that fail or hang."""

    def __init__(self, keeper: Keeper, *, health_timeout: float, stall_timeout: float) -> None:
        self.keeper = keeper
        self.pool = keeper.members.pool
        self.health_timeout = health_timeout
        self._stall_timeout = stall_timeout

    async def serve(self, engine: Engine, on_change: Callable[[], None] = lambda: None) -> None:
        """Keep `engine` in the pool until it fails a health check, or this call is cancelled.

        `on_change` is called as it joins, and again as it leaves.
        """
        if await self._check(engine, asks_scheduler=True) is not _Verdict.HEALTHY:
            return
        await self.keeper.add(engine)
        on_change()
        engine.exited.add_done_callback(lambda _: engine.suspect.set())
        asked = monotonic()
        try:
            while True:
                engine.suspect.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(CHECK_INTERVAL):
                        await engine.suspect.wait()
                    await asyncio.sleep(0.05)  # One check for all the streams that failed together.
                # An idle vLLM runs its model to answer, so it is asked less often.
                idle = monotonic() - max(asked, engine.last_output)
                asks = engine.paused or engine.silence > CHECK_INTERVAL or idle > _IDLE_INTERVAL
                if await self._check(engine, asks_scheduler=asks) is _Verdict.FAILED:
                    log.warning("Engine %s is out of the pool.", engine.name)
                    return
                if asks:
                    asked = monotonic()
        finally:
            self.keeper.remove(engine)
            on_change()

    async def close_when_idle(self, engine: Engine) -> None:
        """Close an engine once its streams have ended. Until then it may still hang."""
        self.pool.leaving.append(engine)
        # An engine that is draining may have stopped listening, and still be sending. So it is hung
        # only once it has done neither for a while. Checks are counted, as a clock counts our lag.
        missed = 0
        try:
            while engine.load:
                last_output = engine.last_output
                await asyncio.sleep(CHECK_INTERVAL)
                if engine.last_output > last_output:
                    missed = 0
                elif engine.load:
                    verdict = await self._judge(engine, self._probe_leaving(engine))
                    if verdict is not _Verdict.UNKNOWN:
                        missed = missed + 1 if verdict is _Verdict.FAILED else 0
                    if missed * CHECK_INTERVAL >= self._stall_timeout:
                        _give_up_on(engine)
        finally:
            self.pool.leaving.remove(engine)
            await engine.close()

    async def _check(self, engine: Engine, *, asks_scheduler: bool) -> _Verdict:
        """A queued request or a long prefill is silent too, so silence alone is never a hang."""

        async def probe() -> bool:
            healthy = await _unless_hung(engine, engine.is_healthy(), self.health_timeout)
            if healthy and asks_scheduler:
                await self._ask_scheduler(engine)
            return healthy and not engine.exited.done()

        return await self._judge(engine, probe())

    async def _probe_leaving(self, engine: Engine) -> bool:
        """It need not take new work, but it must answer."""
        await _unless_hung(engine, engine.is_healthy(), self.health_timeout)
        await self._ask_scheduler(engine)
        return True

    async def _ask_scheduler(self, engine: Engine) -> None:
        for rounds_left in reversed(range(_PAUSED_FACTOR)):
            try:
                await _unless_hung(engine, engine.wait_for_step(), self._stall_timeout)
                return
            except HungError:
                if not (rounds_left and engine.paused):  # It may have paused since it was asked.
                    raise

    async def _judge(self, engine: Engine, probe: Awaitable[bool]) -> _Verdict:
        try:
            return _Verdict.HEALTHY if await probe else _Verdict.FAILED
        except HungError:
            _give_up_on(engine)
        except Exception as error:
            if is_own_shortage(error) and not engine.exited.done():
                log.warning(
                    "Cannot check engine %s, through no fault of its own: %s", engine.name, error
                )
                return _Verdict.UNKNOWN
        return _Verdict.FAILED


class HungError(Exception):
    """An engine neither answered a probe nor sent anything."""


def _give_up_on(engine: Engine) -> None:
    log.warning("Engine %s hung with %d streams.", engine.name, engine.load)
    engine.suspect.set()
    engine.abort_all(_HUNG)


async def _unless_hung(engine: Engine, probe: Awaitable[bool | None], timeout: float) -> bool:
    """The probe's answer. An engine that is too busy to answer, but sends tokens, is healthy."""
    started = monotonic()
    try:
        async with fair_timeout(timeout):
            return bool(await probe)
    except TimeoutError:
        if engine.last_output > started + timeout / 2:
            return True
        raise HungError from None
