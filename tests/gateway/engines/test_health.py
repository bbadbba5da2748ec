"""Which engines are judged hung, and which are not to blame."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import uvloop
from aiohttp import WSMsgType
from websockets.frames import Frame, Opcode

from gateway.engines.remote import make_session
from gateway.engines.timing import fair_timeout
from gateway.http.listening import HttpServer, listen
from gateway.server.assembly import Gateway
from gateway.settings import Settings
from harness.scripted import chain, chained, held
from harness.servers import eventually
from tests.gateway.engines.peers import scripted_link
from tests.support.following import following_upstreams, until
from tests.support.sse import generate, refusal

SHORT_WAITS = ("--health-timeout", "2", "--stall-timeout", "4")


@pytest.fixture
def threads():
    threads = ThreadPoolExecutor()
    yield threads
    threads.shutdown(wait=False)  # After a failure, a stream may last until its gateway is killed.


def assert_nobody_was_blamed(gateway):
    assert "hung" not in gateway.log and "out of the pool" not in gateway.log, gateway.log
    assert gateway.metric("tokenwire_failovers_total") == 0


def test_a_hung_core_is_ejected_though_its_front_end_answers(new_engine, new_gateway):
    """As by default, vLLM stops waiting for its core sooner than the gateway does."""
    engines = [new_engine(), new_engine()]
    gateway = new_gateway(engines, "--stall-timeout", "2")

    def hang_the_first(engine):
        def script(body):
            engine.core_frozen = not any(other.core_frozen for other in engines)
            return chained(body)

        return script

    for engine in engines:
        engine.script, engine.probe_timeout = hang_the_first(engine), 0.6
    body = {"prompt": [5], "max_tokens": 3, "stream": False}  # Keep-alives would defeat a timeout.
    reply = gateway.http.post("/v1/generate", json=body).json()
    assert reply["choices"][0]["token_ids"] == chain([5], 3)
    time.sleep(1.5)
    assert gateway.metric("tokenwire_engine_up") == 1
    for engine in engines:
        engine.core_frozen = False
    eventually(lambda: gateway.metric("tokenwire_engine_up") == 2)


def test_a_paused_engine_keeps_its_streams_and_gets_no_more(new_engine, new_gateway, threads):
    engines = [new_engine(), new_engine()]
    gateway = new_gateway(engines, *SHORT_WAITS)
    released = threading.Event()
    for engine in engines:
        engine.script = lambda body: held(chained(body), 5, released)
    reply = threads.submit(generate, gateway, prompt=[5], max_tokens=40)
    eventually(lambda: gateway.metric("tokenwire_completion_tokens_total"))
    (busy,) = [engine for engine in engines if engine.running]
    busy.paused = True
    released.set()
    time.sleep(4)
    for first in range(4, 12):
        generate(gateway, prompt=[first], max_tokens=1)
    busy.core_frozen, busy.probe_timeout = True, 0.5  # It loads new weights.
    time.sleep(6)
    busy.paused = busy.core_frozen = False
    assert reply.result().ids == chain([5], 40)
    assert len(busy.requests) == 1
    assert_nobody_was_blamed(gateway)


def test_a_long_step_does_not_fail_the_check_that_asks_for_weights(new_engine, new_gateway):
    engine = new_engine()
    engine.tells_weights = True
    gateway = new_gateway([engine], "--health-timeout", "1")
    engine.core_frozen = True
    time.sleep(3)
    engine.core_frozen = False
    assert_nobody_was_blamed(gateway)


def test_an_idle_engine_whose_core_hangs_is_ejected(new_engine, monkeypatch):
    monkeypatch.setattr("gateway.serving.health._IDLE_INTERVAL", 0.1)
    engine = new_engine()
    engine.probe_timeout = 0.2

    async def scenario():
        async with following(engine.url, stall_timeout=1) as pool:
            engine.core_frozen = True
            await until(lambda: not pool.ready)

    asyncio.run(scenario())


def test_a_stall_of_the_gateway_is_not_the_engines(new_engine, new_gateway, threads):
    engine = new_engine()
    gateway = new_gateway([engine], "--health-timeout", "1")
    engine.script = [7, 4.0, 1]
    reply = threads.submit(generate, gateway, prompt=[5])
    eventually(lambda: engine.running)

    def stop_the_gateway_in_mid_check():
        engine.health = 200
        gateway.signal_all(signal.SIGSTOP)
        return 200

    engine.health = stop_the_gateway_in_mid_check
    eventually(lambda: psutil.Process(gateway.process.pid).status() == psutil.STATUS_STOPPED)
    time.sleep(2)
    gateway.signal_all(signal.SIGCONT)
    assert reply.result().ids == [7, 1]
    assert_nobody_was_blamed(gateway)


def test_a_links_heartbeat_outlasts_a_stall_and_finds_a_dead_peer():
    async def scenario():
        async with scripted_link(health_timeout=0.5) as (engine, peer):
            assert (await peer.receive()).type is WSMsgType.PING
            time.sleep(1.5)
            await asyncio.sleep(0.01)
            await peer.pong()
            assert (await peer.receive(10)).type is WSMsgType.PING
            assert not engine.exited.done()
            await asyncio.wait_for(engine.exited, 30)

    asyncio.run(scenario())


def test_an_engines_heartbeat_outlasts_its_stall_and_finds_a_dead_peer():
    async def app(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        await receive()

    async def scenario():
        loop = asyncio.get_running_loop()
        server = HttpServer(app, Gateway(Settings(reader_timeout=0.5)).clients)
        listener = listen("127.0.0.1", 0)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        async with make_session() as session, session.ws_connect(url, autoping=False) as link:
            ping = await link.receive(30)
            frame = Frame(Opcode.PONG, bytes(ping.data)).serialize(mask=True)

            def answer_and_stall():  # In a socket's callback, where steps are delivered.
                loop.remove_reader(near)
                os.write(link.get_extra_info("socket").fileno(), frame)
                time.sleep(2)

            near, far = socket.socketpair()
            with near, far:
                loop.add_reader(near, answer_and_stall)
                far.send(b"x")
                assert (await link.receive(30)).type is WSMsgType.PING
            assert (await link.receive(30)).type is WSMsgType.CLOSE
        server.should_exit = True
        await serving

    uvloop.run(scenario())


def test_a_timeout_counts_no_stall_and_still_ends():
    async def scenario():
        async with fair_timeout(0.2):
            time.sleep(0.4)
            await asyncio.sleep(0.01)
        with pytest.raises(TimeoutError):
            async with fair_timeout(0.2):
                await asyncio.Event().wait()

    asyncio.run(scenario())


def test_a_stall_does_not_time_a_connection_out(new_engine, monkeypatch):
    monkeypatch.setattr("gateway.engines.remote._CONNECT_SECONDS", 0.4)
    engine = new_engine()

    async def scenario():
        async with make_session() as session:
            asyncio.get_running_loop().call_soon(time.sleep, 0.6)
            async with session.get(f"{engine.url}/health") as response:
                assert response.status == 200

    asyncio.run(scenario())


def test_a_gateway_with_no_descriptors_blames_no_engine(new_engine, new_gateway, threads):
    engine = new_engine()
    gateway = new_gateway([engine], *SHORT_WAITS)
    engine.script = [7, 8.0, 1]
    reply = threads.submit(generate, gateway, prompt=[5])
    eventually(lambda: gateway.metric("tokenwire_completion_tokens_total"))
    process = psutil.Process(gateway.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    # These take the connections that were kept open, and the rest get none.
    error = refusal(
        gateway.http.post("/v1/generate", json={"prompt": [5], "n": 8, "stream": False}), 503
    )
    assert error.code == "overloaded"
    assert reply.result().ids == [7, 1]
    assert gateway.status() == 200
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    engine.script = chained
    assert generate(gateway, prompt=[5], max_tokens=2).ids == chain([5], 2)
    assert "Cannot check engine" in gateway.log
    assert_nobody_was_blamed(gateway)


def test_a_resolver_with_no_descriptors_drops_no_engine(new_engine):
    engine = new_engine()

    async def scenario():
        async with following(f"dns+http://localhost:{engine.port}") as pool:
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                with pytest.raises(OSError):
                    socket.socket()
                await asyncio.sleep(2.5)
                assert pool.ready and pool.expected
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    asyncio.run(scenario())


@contextlib.asynccontextmanager
async def following(url, **options):
    async with following_upstreams(url, **options) as gateway:
        yield gateway.models.default.pool
