"""The HTTP connection: what it bounds, and what it must still let through."""

import contextlib
import json
import random
import re
import resource
import select
import sys
import time

import pytest

from gateway.engines.link import VERSION
from harness.scripted import HANG, chain, chained, paced
from harness.servers import Process, eventually, free_port
from tests.support.raw import (
    GET,
    UPGRADE,
    cpu_before_a_reply,
    memory_under,
    post,
    push,
    read_all,
    read_reply,
    send,
)
from tests.support.slowness import slowness
from tests.support.sse import Streamed, generate, read_events

LAST_GET = b"GET /health/live HTTP/1.1\r\nconnection: close\r\n\r\n"
CHUNKED = b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
HI = b'f\r\n{"prompt":"hi"}\r\n'
KEY = "authorization: Bearer k\r\n"


def statuses(replies):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d{3}) ", replies)]


def error_code(client, status=400):
    got, body = read_reply(client)
    assert got == status
    return json.loads(body)["error"]["code"]


def has_closed(client):
    return client.getsockopt(6, 11, 1)[0] != 1  # The first byte of TCP_INFO; 1 is ESTABLISHED.


def test_pipelined_requests_are_answered_in_order(gateway):
    trio = GET + post({"prompt": "a\r\n\r\n"}, "/tokenize") + b"GET /none HTTP/1.1\r\n\r\n"
    with send(gateway, (trio + CHUNKED + HI + b"0\r\n\r\n") * 200 + LAST_GET) as client:
        assert statuses(read_all(client)) == [200, 200, 404, 200] * 200 + [200]


def test_a_client_that_pipelines_and_never_reads_costs_little(gateway):
    with memory_under(gateway, 30), send(gateway, receive_buffer=4096) as client:
        push(client, b"GET /openapi.json HTTP/1.1\r\n\r\n" * 300_000)
        assert generate(gateway, prompt=[5], max_tokens=2).ids == chain([5], 2)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("behind", [1, 300_000])
def test_closing_after_pipelined_requests_aborts_the_engine(gateway, engine, stream, behind):
    engine.script = [HANG]
    with send(gateway, post({"prompt": [5], "stream": stream}) + GET) as client:
        eventually(lambda: engine.running == 1)
        push(client, GET * behind)
    eventually(lambda: engine.running == 0)


@pytest.mark.parametrize("packet", [1 << 20, 65_535, 4099])
@pytest.mark.parametrize("start", [b"GET /health/live HTTP/1.1\r\nx: ", b"GET /health/live?"])
def test_the_limit_on_a_head_is_exact_however_it_is_split(gateway, packet, start):
    end = b"\r\n\r\n" if b"HTTP" in start else b" HTTP/1.1\r\n\r\n"
    for size, status in ((65_536, 200), (65_537, 400), (100_000, 400)):
        head = start.ljust(size - len(end), b"a") + end
        with send(gateway) as client:
            for at in range(0, size, packet):
                client.sendall(head[at : at + packet])
                time.sleep(0.002)
            assert read_reply(client)[0] == status


def test_the_limit_holds_for_a_pipelined_head(gateway):
    with send(gateway, GET + b"GET / HTTP/1.1\r\nx: " + b"a" * 70_000 + b"\r\n\r\n") as client:
        assert statuses(read_all(client)) == [200, 400]


@pytest.mark.parametrize(
    "request_",
    [
        b"GET /health HTTP/1.1\r\n" + b"a:\r\n" * 257 + b"\r\n",
        b"\r\n" * 40_000 + GET,
        CHUNKED + HI + b"0\r\n" + b"a: b\r\n" * 1_000_000 + b"\r\n",
        CHUNKED + HI + b"0\r\na: " + b"b" * 1_000_000 + b"\r\n\r\n",
        CHUNKED + b"1;" + b"e" * 1_000_000 + b"\r\n \r\n" + HI + b"0\r\n\r\n",
        CHUNKED + (b"1;" + b"e" * 1000 + b"\r\n \r\n") * 1000 + HI + b"0\r\n\r\n",
    ],
    ids=["headers", "blank lines", "trailers", "one trailer", "one extension", "extensions"],
)
def test_what_is_not_body_is_bounded(gateway, request_):
    with memory_under(gateway, 30), send(gateway, request_) as client:
        assert error_code(client) == "headers_too_large"


def test_a_trailer_is_no_header(gateway):
    with send(gateway, CHUNKED + HI + b"0\r\nx-request-id: trailer\r\n\r\n" + LAST_GET) as client:
        replies = read_all(client)
    assert statuses(replies) == [200, 200] and b"trailer" not in replies


def test_one_byte_chunks_are_read_while_others_are_served(gateway):
    with send(gateway, CHUNKED + b"1\r\n \r\n" * 300_000 + HI + b"0\r\n\r\n") as client:
        assert cpu_before_a_reply(gateway) < slowness()
        assert read_reply(client)[0] == 200


def test_a_body_that_nobody_reads_is_thrown_away_and_the_reply_arrives(gateway):
    head = b"POST /none HTTP/1.1\r\ncontent-length: 50000000\r\n\r\n"
    with memory_under(gateway, 30), send(gateway, head + b"a" * 50_000_000) as client:
        assert error_code(client, 404) == "not_found"
        assert client.recv(1) == b""


def test_a_refused_request_s_memory_goes_back_at_once(gateway):
    request = post({"prompt": [5], "unknown": "a" * 8_000_000})
    with memory_under(gateway, 120), send(gateway) as client:
        for _ in range(30):
            client.sendall(request)
            assert error_code(client) == "unknown_field"


def test_an_offer_of_another_protocol_is_declined_and_the_body_kept(gateway):
    offer = "connection: upgrade\r\nupgrade: h2c\r\n"
    request = post({"prompt": "hi"}, "/tokenize", headers=offer)
    for cut in (request.index(b"2c"), len(request)):
        with send(gateway, request[:cut]) as client:
            time.sleep(0.02)
            client.sendall(request[cut:] + LAST_GET)
            assert statuses(read_all(client)) == [200, 200]


@pytest.mark.parametrize(
    ("path", "body", "last"),
    [
        ("/v1/generate", {}, b'{"usage":'),
        ("/v1/generate", {"resumable": True}, b'{"usage":'),
        ("/v1/completions", {"stream": True}, b"[DONE]"),
    ],
)
def test_http_1_0_gets_a_stream_with_no_chunks(gateway, engine, path, body, last):
    engine.script = lambda body: paced(chained(body), 0.01)
    with send(gateway, post({"prompt": [5], "max_tokens": 9} | body, path, "1.0")) as client:
        head, _, stream = read_all(client).partition(b"\r\n\r\n")
    assert b"chunked" not in head and b"connection: close" in head
    assert re.fullmatch(rb"((id|event|data|): .*\n|\n)+", stream)
    assert stream.splitlines()[-2].startswith(b"data: " + last)


def test_http_1_0_gets_a_collected_reply(gateway):
    body = {"prompt": [5], "max_tokens": 3000, "stream": False, "top_logprobs": 5}
    with send(gateway, post(body, version="1.0")) as client:
        reply = json.loads(read_all(client).partition(b"\r\n\r\n")[2])
    assert reply["choices"][0]["token_ids"] == chain([5], 3000)


@pytest.mark.parametrize(
    "frames",
    [b"\x89\xfd\0\0\0\0" + b"p" * 125, b"\x00\x81\0\0\0\0f"],
    ids=["pings", "fragments"],
)
def test_a_websocket_cannot_pile_up_frames(gateway, frames):
    with memory_under(gateway, 30), send(gateway, UPGRADE % VERSION, 4096) as client:
        assert client.recv(12) == b"HTTP/1.1 101"
        push(client, b"\x02\x80\0\0\0\0" + frames * (40_000_000 // len(frames)))
        assert cpu_before_a_reply(gateway) < slowness()


def test_leaving_in_the_middle_of_a_large_reply_is_no_error(gateway, engine):
    engine.script = [[7] * 10] * 400
    body = {"prompt": [5], "max_tokens": 4000, "n": 3, "stream": False, "top_logprobs": 20}
    before = gateway.metric("tokenwire_requests_total", outcome="disconnected")
    with send(gateway, post(body), receive_buffer=4096) as client:
        client.recv(1)
    eventually(lambda: gateway.metric("tokenwire_requests_total", outcome="disconnected") > before)
    assert "Traceback" not in gateway.log


def test_an_upgrade_waits_for_the_reply_before_it(gateway, engine):
    engine.script = [7, 0.1, 8]
    with send(gateway, post({"prompt": [5], "max_tokens": 2}) + UPGRADE % VERSION) as client:
        replies = b""
        while b"HTTP/1.1 101" not in replies:
            replies += client.recv(1 << 16)
    assert b"event: done" in replies.partition(b"HTTP/1.1 101")[0]


def test_fuzz(gateway, stack):
    """Mangled requests in random packets get replies or a close, never a 500 or a traceback."""
    rng = random.Random(0)
    whole = [
        GET,
        post({"prompt": [5], "max_tokens": 2}),
        post({"prompt": [5], "max_tokens": 2}, version="1.0"),
        post({"prompt": "a"}, "/tokenize", headers="expect: 100-continue\r\n"),
        post({"prompt": "a"}, "/tokenize", headers="connection: upgrade\r\nupgrade: h2c\r\n"),
        CHUNKED + b"1;a=b\r\n \r\n" + HI + b"0\r\na: b\r\n\r\n",
        b"HEAD /v1/streams/%ff?a HTTP/1.1\r\nhost: localhost\r\norigin: null\r\n\r\n",
        b"CONNECT localhost:1 HTTP/1.1\r\n\r\n",
        b"OPTIONS http://localhost HTTP/1.1\r\n\r\n",
        UPGRADE % VERSION + b"\x82\x81\0\0\0\0\x90",
    ]
    noise = [b"", b"\r\n", b"\n", b"\r\n\r\n", b"\0", b"\xff", b" ", b":", b"9" * 20, b"[", b"-"]
    eventually(lambda: "curl -N" in gateway.log)  # The greeting may come just after readiness.
    before = len(gateway.log)
    for _ in range(500):
        data = bytearray(b"".join(rng.choices(whole, k=rng.randint(1, 3))))
        for _ in range(rng.randint(0, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 3)] = rng.choice(noise)
        replies = b""
        with send(gateway) as client, contextlib.suppress(ConnectionError):
            while data:
                client.sendall(data[: (size := rng.choice([1, 3, 40, 1000]))])
                del data[:size]
            while select.select([client], [], [], 0.003)[0] and (more := client.recv(1 << 16)):
                replies += more
        assert 500 not in statuses(replies)
    assert generate(gateway, prompt=[5], max_tokens=2).ids == chain([5], 2)
    eventually(lambda: gateway.metric("tokenwire_streams") == 0)
    assert not [line for line in gateway.log[before:].split("\n")[1:-1] if line[0] != "{"]


def test_idle_connections_leave_room_for_engines_and_clients(new_engine, stack):
    engine, port = new_engine(), free_port()
    serve = [sys.executable, "-m", "gateway", "serve", "--port", port, "--upstream", engine.url]
    command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *serve, "--api-key", "k"]
    gateway = stack.enter_context(Process(command, port)).ready()
    key = {"authorization": "Bearer k"}
    engine.script = lambda body: paced(chained(body), 0.1)
    pooled = stack.enter_context(send(gateway, post({"prompt": "a"}, "/tokenize", headers=KEY)))
    assert read_reply(pooled)[0] == 200
    body = {"prompt": [5], "max_tokens": 15}
    with gateway.http.stream("POST", "/v1/generate", json=body, headers=key) as running:
        for i in range(min(600, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)):
            stack.enter_context(send(gateway, (b"", GET, b"GET /")[i % 3]))
        assert len(generate(gateway, key, prompt=[5], max_tokens=2, n=40).ids) == 80
        assert Streamed.of(read_events(running)).ids == chain([5], 15)
    pooled.sendall(GET)
    assert read_reply(pooled)[0] == 200


def test_the_worst_holders_go_when_sockets_are_over_the_budget(new_engine, new_gateway, stack):
    gateway = new_gateway([new_engine()], "--max-buffered-bytes", "4000000")
    unfinished = b"GET /health/live HTTP/1.1\r\nx: "
    small = stack.enter_context(send(gateway, unfinished))
    large = [stack.enter_context(send(gateway, unfinished + b"a" * 60_000)) for _ in range(50)]
    eventually(lambda: sum(map(has_closed, large)) == 50 - 1_000_000 // 60_030)
    small.sendall(b"a\r\n\r\n")
    assert read_reply(small)[0] == 200
    assert generate(gateway, prompt=[5], max_tokens=2).ids == chain([5], 2)
