"""Nothing that crosses a link or comes from an upstream holds the event loop or piles up."""

import asyncio
import contextlib
import json
import signal
import socket
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy
import psutil
import pytest
import uvloop
from websockets.exceptions import ConnectionClosed

from gateway.engines.base import (
    UNREADABLE,
    Delta,
    EngineRequest,
    Fault,
    PackedScores,
    Sampling,
    TokenInfo,
)
from gateway.engines.link_messages import Step
from harness.scripted import HANG, ScriptedVllm, chain
from harness.servers import eventually, tokenwire
from tests.gateway.engines.peers import (
    ask,
    encode,
    http_engine,
    ids_of,
    scripted_link,
    short_passes,
)
from tests.gateway.engines.test_link import next_step, open_link, submit
from tests.support.raw import cpu_before_a_reply
from tests.support.slowness import slowness
from tests.support.sse import generate

MILLION = 1_000_000
FULL = (16 << 20) - 1000


def array_of(count, item):
    return msgspec.Raw(b"\xdd" + count.to_bytes(4) + item * count)


def request(prompt=(5,), **sampling):
    return {"id": "a", "prompt": prompt, "sampling": {"max_tokens": 1} | sampling}


@pytest.fixture(scope="module")
def tier(toy_folder, toy):
    """An engine tier with default settings, and a context that takes a million ids."""
    with ScriptedVllm(toy_folder, toy) as engine:
        engine.context = MILLION + 100
        with tokenwire("--upstream", engine.url) as server:
            yield server.ready()
            assert "Traceback" not in server.log


# For each message, whether its request is served or refused. With None the link may close.
MESSAGES = {
    "a million ids": (lambda: [request([200] * MILLION)], "served"),
    "too many ids": (lambda: [request(array_of(FULL, b"\x05"))], "refused"),
    "stop ids": (lambda: [request(stop_token_ids=array_of(FULL, b"\x05"))], "refused"),
    "biases": (lambda: [request(logit_bias=dict.fromkeys(range(MILLION), 999.0))], "refused"),
    "lists as a schema": (lambda: [request(structured_outputs={"json": array_of(FULL, b"\x90")})], "refused"),
    "an unknown field": (lambda: [request() | {"more": array_of(FULL, b"\x80")}], "refused"),
    "many requests": (lambda: [request([], stop_token_ids=[5] * 100)] * 100_000, "refused"),
    "many aborts": (lambda: array_of(FULL, b"\xa0"), None),
    "deep": (lambda: msgspec.Raw(b"\x91" * MILLION + b"\x00"), None),
}  # fmt: skip
MARKS = {"many requests": pytest.mark.slow}


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in MESSAGES])
def test_one_message_to_an_engine(tier, name):
    make, outcome = MESSAGES[name]
    commands = make()
    process = psutil.Process(tier.process.pid)

    def send():
        with open_link(tier) as link:
            link.recv()
            link.send(encode(commands))
            deltas = []
            try:
                while not outcome or len(deltas) < len(commands):
                    deltas += msgspec.msgpack.decode(link.recv(120), type=Step).deltas
            except ConnectionClosed:
                return None
            return "refused" if deltas[0].failure else "served"

    longest, memory = 0, [process.memory_info().rss]
    with ThreadPoolExecutor() as threads:
        result = threads.submit(send)
        while not result.done():
            longest = max(longest, cpu_before_a_reply(tier))
            time.sleep(0.005)
            memory.append(process.memory_info().rss)
    assert result.result() == outcome
    assert longest < 0.5 * slowness() and max(memory) - memory[0] < 150 << 20


def slow_link(server):
    narrow = socket.socket()
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    narrow.connect(("127.0.0.1", server.port))
    return open_link(server, sock=narrow, max_queue=1)


def test_steps_for_a_slow_gateway_count_in_the_budget(new_engine, new_gateway):
    engine = new_engine()
    back = new_gateway([engine], "--max-buffered-bytes", 8 << 20)
    engine.script = lambda body: [[300] * 100] * 39 + [HANG] if body["token_ids"] == [9] else [1]
    with slow_link(back) as stuck:
        for number in range(12):
            submit(stuck, str(number), prompt=[9], max_tokens=4000, logprobs=24)
        eventually(lambda: len(engine.requests) == 12 and not engine.running, 90)
    assert generate(back, prompt=[5]).ids == [1]


def test_a_drain_delivers_the_last_steps(new_engine, new_gateway):
    engine = new_engine()
    back = new_gateway([engine])
    engine.script = [[300] * 100] * 40
    with slow_link(back) as link:
        link.recv()
        for number in range(4):
            submit(link, str(number), max_tokens=4000, logprobs=24)
        eventually(lambda: len(engine.requests) == 4 and not back.metric("tokenwire_streams"), 90)
        back.process.send_signal(signal.SIGTERM)
        time.sleep(3)
        deltas = []
        while sum(delta.finish_reason == "length" for delta in deltas) < 4:
            with contextlib.suppress(ConnectionClosed):
                link.send(encode(["gone"]))  # A process that has exited answers this with a reset.
            deltas += next_step(link).deltas
        assert len(ids_of(deltas)) == 16000
    assert back.exit_code() == 0


def test_a_drain_waits_for_a_gateway_whose_kernel_already_has_the_last_steps(
    new_engine, new_gateway
):
    engine = new_engine()
    back = new_gateway([engine])
    with open_link(back, max_queue=1) as link:
        for number in range(4):  # After the first of these, the client's library stops reading.
            submit(link, str(number), max_tokens=1)
            eventually(lambda: len(engine.requests) > number)  # noqa: B023
            eventually(lambda: not back.metric("tokenwire_streams"))
        back.process.send_signal(signal.SIGTERM)
        time.sleep(2)
        with contextlib.suppress(ConnectionClosed):
            link.send(encode(["gone"]))  # A process that has exited answers this with a reset.
        link.recv()
        for _ in range(4):
            assert next_step(link).deltas[0].finish_reason == "length"
    assert back.exit_code() == 0


def test_each_key_has_its_own_cache_over_a_link(new_engine, new_gateway):
    engine = new_engine()
    back = new_gateway([engine], "--api-key", "one", "--api-key", "two")
    for key in ("one", "two", "one"):
        with open_link(back, additional_headers={"authorization": f"Bearer {key}"}) as link:
            link.recv()
            submit(link, max_tokens=1)
            next_step(link)
    one, two, again = (body["cache_salt"] for body in engine.requests)
    assert one == again != two


def test_prompt_scores_cross_a_link_in_either_form(gateway, new_gateway):
    body = {"prompt": [5, 6, 7], "max_tokens": 0, "echo": True, "logprobs": 3}
    direct, linked = (
        server.http.post("/v1/completions", json=body).json()["choices"]
        for server in (gateway, new_gateway([gateway]))
    )
    assert direct == linked
    with open_link(gateway) as link:
        link.recv()
        submit(link, prompt=[5, 6], max_tokens=1, logprobs=1, prompt_logprobs=3)
        (scored,) = next_step(link).deltas[0].prompt_scores
        assert scored == TokenInfo(-2.0, [(4, -1.0), (6, -2.0)], rank=2)


@pytest.mark.slow
def test_long_steps_from_an_engine():
    rows = 100_000
    scores = PackedScores.of(numpy.ones((rows, 20)), -numpy.ones((rows, 20)))
    score = TokenInfo(-1.0, [(300 + i, -1.0) for i in range(128)])
    steps = [
        Step(None, [Delta("scored", [7], "length", [score], scores)]),
        Step(None, [Delta("other", [7], None, [score])] * 8000 + [Delta("last", [8], "stop")]),
        [None, [["flooded", array_of(FULL, b"\x05")]]],
        [None, [["listed", [7], None, None, array_of(MILLION, encode(TokenInfo(-1.0, [])))]]],
    ]
    messages = list(map(encode, steps))

    async def scenario():
        async with scripted_link() as (engine, peer), short_passes():
            scored = ask(engine, "scored", [5] * (rows + 1), logprobs=1, prompt_logprobs=19)
            last, *failed = (ask(engine, name, [5]) for name in ("last", "flooded", "listed"))
            await peer.receive()
            for message in messages:
                await peer.send_bytes(message)
            assert (await scored)[0].prompt_scores == scores
            assert ids_of(await last) == [8]
            assert [(await deltas)[0].failure for deltas in failed] == [UNREADABLE] * 2
            assert not engine.exited.done()

    uvloop.run(scenario())


def test_commands_for_a_slow_engine_are_not_encoded_ahead():
    prompt = [70_000] * MILLION

    async def scenario():
        async with scripted_link() as (engine, _), short_passes():
            tracemalloc.start()
            replies = [ask(engine, str(number), prompt) for number in range(128)]
            await asyncio.sleep(1)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            for reply in replies:
                reply.cancel()
            assert peak < 100 << 20

    uvloop.run(scenario())


@pytest.mark.slow
def test_two_million_prompt_scores_from_an_upstream(new_engine):
    upstream, rows = new_engine(), 100_000
    row = {i: {"logprob": -i / 7, "rank": i, "decoded_token": '}},{"'} for i in range(20, 0, -1)}
    choice = {"token_ids": [7], "finish_reason": "length"}
    upstream.script = b'{"prompt_logprobs": [null%b], "choices": [%b]}' % (
        (b", " + json.dumps(row).encode()) * rows,
        json.dumps(choice).encode(),
    )

    async def scenario():
        async with http_engine(upstream.url) as engine, short_passes():
            return await ask(
                engine, "a", [20] * (rows + 1), max_tokens=1, logprobs=1, prompt_logprobs=19
            )

    (delta,) = uvloop.run(scenario())
    assert len(delta.prompt_scores) == rows
    assert next(iter(delta.prompt_scores)) == TokenInfo(
        -20 / 7, [(i, -i / 7) for i in range(1, 20)], rank=20
    )


@pytest.mark.parametrize(
    ("start", "sampling"), [(b"data: {", {}), (b'{"prompt_logprobs":[', {"prompt_logprobs": 1})]
)
def test_an_endless_line_from_an_upstream(new_engine, start, sampling):
    upstream = new_engine()
    upstream.script = start + b" " * (8 << 20) if sampling else [start, *[b" " * 4096] * 2048, HANG]

    async def scenario():
        async with http_engine(upstream.url) as engine, short_passes():
            assert (await ask(engine, "a", [5], **sampling))[-1].failure.fault is Fault.BROKE

    uvloop.run(scenario())
    eventually(lambda: not upstream.running)


def test_an_upstream_that_goes_on_after_the_end_is_left(gateway, engine):
    ending = {"choices": [{"token_ids": [7], "finish_reason": "length"}]}
    engine.script = [ending, HANG]
    assert generate(gateway, prompt=[5], max_tokens=1).ids == [7]
    eventually(lambda: not engine.running)


def test_request_bodies_are_not_kept(new_engine, new_gateway):
    engine = new_engine()
    gateway = new_gateway([engine], "--health-timeout", "120")

    def forget_the_schema(body):
        del body["sampling_params"]["structured_outputs"]
        return [HANG]

    engine.script = forget_the_schema
    schema = {"schema": {"description": "x" * (MILLION - 1000)}}
    body = {
        "prompt": [5],
        "n": 128,
        "response_format": {"type": "json_schema", "json_schema": schema},
    }
    process = psutil.Process(gateway.process.pid)
    time.sleep(1)
    before = process.memory_info().rss
    with socket.create_connection(("127.0.0.1", gateway.port)) as client:
        data = json.dumps(body).encode()
        head = (
            f"POST /v1/generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(data)}\r\n\r\n"
        )
        engine.frozen = True  # As a busy server does, it takes connections and answers none yet.
        client.sendall(head.encode() + data)
        eventually(lambda: gateway.metric("tokenwire_streams") == 128, 90)
        time.sleep(2)
        assert process.memory_info().rss - before < 80 << 20
        engine.frozen = False
        eventually(lambda: engine.running == 128, 90)
        assert process.memory_info().rss - before < 80 << 20
    eventually(lambda: not engine.running)
    engine.reset()
    assert generate(gateway, prompt=[5], max_tokens=2).ids == chain([5], 2)


def test_many_streams_fail_a_few_in_each_pass():
    """Each listener may move its stream, with a long prompt, to another engine."""
    heard = []

    def listener(delta, now):
        heard.append(delta.request_id)
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass

    async def scenario():
        async with scripted_link() as (engine, peer), short_passes():
            for name in map(str, range(400)):
                sampling = Sampling(max_tokens=1)
                engine.submit(EngineRequest(id=name, prompt=[5], sampling=sampling), listener)
            await peer.close()
            await engine.exited
            engine.abort("399")
            await engine.close()
            await asyncio.sleep(0.01)

    uvloop.run(scenario())
    assert heard == list(map(str, range(399)))
