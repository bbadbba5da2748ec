"""A gateway's parts on the running event loop, following upstreams as the process would."""

import asyncio
import contextlib

from gateway.server.assembly import Gateway
from gateway.settings import Settings


async def until(condition):
    async with asyncio.timeout(30):
        while not (result := condition()):
            await asyncio.sleep(0.02)
    return result


@contextlib.asynccontextmanager
async def following_upstreams(upstream, **options):
    """Gives the `Gateway`, once an engine is ready."""
    gateway = Gateway(Settings(upstream=upstream, **options))
    gateway.request_log.close()
    running = asyncio.create_task(gateway.host.run_engines([]))
    try:
        await until(lambda: gateway.models.has_ready_engine or running.done())
        assert not running.done(), running.exception()
        yield gateway
        assert not running.done(), running.exception()
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
