"""The gateway's engine classes in this process, over sockets to peers that a test scripts."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import msgspec
from aiohttp import web

from gateway.engines.base import EngineRequest, Sampling
from gateway.engines.link import LinkEngine
from gateway.engines.link_messages import PATH, VERSION, Hello
from gateway.engines.model_info import ModelInfo
from gateway.engines.remote import Server, UnfitError, make_session
from gateway.engines.vllm_http import VllmHttpEngine
from harness.servers import free_port
from tests.support.slowness import slowness

encode = msgspec.msgpack.encode


@contextlib.asynccontextmanager
async def opened(kind, url, health_timeout=30):
    escaped = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: escaped.append(context))
    async with make_session() as session:
        engine = kind(server := Server(session, url))
        with contextlib.suppress(UnfitError):  # A scripted link lists no models.
            engine.set_cards(await server.cards())
        await engine.open(health_timeout)
        try:
            yield engine
        finally:
            await engine.close()
    assert not escaped


def http_engine(url):
    return opened(VllmHttpEngine, url)


@contextlib.asynccontextmanager
async def scripted_link(health_timeout=30, hello=None):
    """A `LinkEngine`, and the socket at the link's other end."""
    accepted, is_over = asyncio.Future(), asyncio.Event()

    async def link(request):
        socket = web.WebSocketResponse(max_msg_size=0, timeout=0.1, autoping=False)
        await socket.prepare(request)
        info = ModelInfo(names=["toy"], root="toy", context_length=1 << 21)
        ours = encode(Hello(VERSION, msgspec.Raw(encode(info)), 16 << 20, None))
        await socket.send_bytes(hello or ours)
        accepted.set_result(socket)
        await is_over.wait()
        return socket

    app, port = web.Application(), free_port()
    app.router.add_get(PATH, link)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        async with opened(LinkEngine, f"http://127.0.0.1:{port}", health_timeout) as engine:
            try:
                yield engine, await accepted
            finally:
                is_over.set()
    finally:
        await runner.cleanup()


def ask(engine, request_id, prompt, **sampling):
    """A future of all the request's deltas."""
    deltas, ended = [], asyncio.Future()

    def listener(delta, now):
        deltas.append(delta)
        if delta.finish_reason or delta.failure:
            ended.set_result(deltas)

    sampling = Sampling(**{"max_tokens": 4} | sampling)
    engine.submit(EngineRequest(id=request_id, prompt=prompt, sampling=sampling), listener)
    return asyncio.ensure_future(asyncio.wait_for(ended, 120))


async def report_when(engine, condition=lambda report: True):
    """Checks the engine's health, as a pool does, until its cache report meets the condition."""
    async with asyncio.timeout(60):
        while (report := engine.cache_report()) is None or not condition(report):
            assert await engine.is_healthy()
            await asyncio.sleep(0.02)
    return report


def ids_of(deltas):
    return [token_id for delta in deltas for token_id in delta.token_ids]


@contextlib.asynccontextmanager
async def short_passes():
    """Fails if one pass of the event loop is long. It counts CPU time, which load leaves alone."""
    state = SimpleNamespace(last=time.thread_time(), longest=0)

    def note():
        now = time.thread_time()
        state.last, state.longest = now, max(state.longest, now - state.last)
        state.next = asyncio.get_running_loop().call_later(0.001, note)

    note()
    yield
    state.next.cancel()
    assert state.longest < 0.4 * slowness()
