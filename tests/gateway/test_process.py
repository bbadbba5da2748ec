"""The command line, and the start and end of the process."""

import signal
import subprocess
import sys
import threading
import time
from itertools import islice

import pytest

from gateway.engines.vllm import installed
from gateway.errors import StartupError
from harness.scripted import HANG, chain, chained, held, paced
from harness.servers import eventually, tokenwire
from tests.support.raw import GET, post, read_all, read_reply, send
from tests.support.sse import Streamed, read_events, refusal


def run(*arguments):
    command = [sys.executable, "-m", "gateway", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180)


def test_open_streams_finish_after_sigterm(new_engine, new_gateway):
    engine, released = new_engine(), threading.Event()
    engine.script = lambda body: held(paced(chained(body), 0.01), 20, released)
    gateway = new_gateway([engine], python=sys.executable)  # Not forked, so it exits as a user's.
    body = {"prompt": [5], "max_tokens": 20}
    with gateway.http.stream("POST", "/v1/generate", json=body) as response:
        events = read_events(response)
        first = list(islice(events, 1))
        gateway.signal_all(signal.SIGTERM)
        eventually(lambda: gateway.status() == 503)
        assert gateway.status("/health/live") == 200
        assert refusal(gateway.http.post("/v1/generate", json=body), 503).code == "draining"
        released.set()
        assert Streamed.of([*first, *events]).ids == chain([5], 20)
    assert gateway.exit_code() == 0
    assert "Traceback" not in gateway.log


def test_streams_that_outlast_the_deadline_get_an_error(new_engine, new_gateway):
    engine = new_engine()
    engine.script = [7, HANG]
    gateway = new_gateway([engine], "--drain-timeout", "0.2")
    with gateway.http.stream("POST", "/v1/generate", json={"prompt": [5]}) as response:
        gateway.signal_all(signal.SIGTERM)
        assert Streamed.of(read_events(response)).error["code"] == "shutting_down"
    assert gateway.exit_code() == 0


def start_large_reply(new_engine, new_gateway, *options, version="1.1"):
    """A gateway, and a client that has read nothing of a reply whose generation has ended."""
    engine, tokens = new_engine(), 10_000
    engine.context, engine.script = 10**6, [[7] * 10] * (tokens // 10)
    gateway = new_gateway([engine], *options)
    body = {"prompt": [5], "max_tokens": tokens, "top_logprobs": 20}
    client = send(gateway, post(body, version=version), receive_buffer=1 << 16)
    eventually(lambda: gateway.metric("tokenwire_completion_tokens_total") == tokens, 90)
    return gateway, client


def test_a_drain_waits_until_a_reply_is_delivered(new_engine, new_gateway):
    gateway, client = start_large_reply(new_engine, new_gateway)
    with client:
        gateway.signal_all(signal.SIGTERM)
        reply = bytearray()
        while len(reply) < 5_600_000:  # The rest, under a megabyte, fits in the kernel.
            reply += client.recv(1 << 16) or pytest.fail("The reply was cut")
        with pytest.raises(subprocess.TimeoutExpired):
            gateway.exit_code(3)
        client.sendall(GET)  # Input that is unread at a close would reset the connection.
        reply += read_all(client)
    assert b"event: done" in reply
    assert gateway.exit_code() == 0


def test_a_reply_that_a_drain_cuts_does_not_look_whole(new_engine, new_gateway):
    options = ("--drain-timeout", "0.2")
    gateway, client = start_large_reply(new_engine, new_gateway, *options, version="1.0")
    with client:
        gateway.signal_all(signal.SIGTERM)
        assert gateway.exit_code() == 0
        with pytest.raises(ConnectionResetError):
            read_all(client)
    assert "not delivered" in gateway.log and "Traceback" not in gateway.log


def test_a_client_with_no_key_cannot_hold_a_drain_up(new_engine, new_gateway):
    gateway = new_gateway([new_engine()], "--api-key", "k")
    with send(gateway, b"GET /openapi.json HTTP/1.1\r\n\r\n" * 1000, 4096) as client:
        client.recv(1)
        gateway.signal_all(signal.SIGTERM)
        assert gateway.exit_code(30) == 0


def test_sighup_changes_nothing(gateway, engine):
    engine.script = lambda body: paced(chained(body), 0.02)
    with gateway.http.stream(
        "POST", "/v1/generate", json={"prompt": [5], "max_tokens": 9}
    ) as reply:
        gateway.signal_all(signal.SIGHUP)
        assert Streamed.of(read_events(reply)).ids == chain([5], 9)
    assert gateway.status() == 200


def test_nobody_is_blamed_for_a_stall_of_the_gateway(new_engine, new_gateway, stack):
    engines = [new_engine(), new_engine()]
    for engine in engines:
        engine.script = lambda body: paced(chained(body), 0.15)
    timeouts = ("--stall-timeout", "--request-timeout", "--resume-timeout")
    gateway = new_gateway(engines, *[word for option in timeouts for word in (option, "4")])
    body = {"prompt": [5], "max_tokens": 45}
    stream = stack.enter_context(gateway.http.stream("POST", "/v1/generate", json=body))
    with gateway.http.stream("POST", "/v1/generate", json=body | {"resumable": True}) as dropped:
        location = dropped.headers["location"]
    sender = stack.enter_context(send(gateway, GET[:-2]))
    upload = post({"prompt": "hi"}, "/tokenize")
    uploader = stack.enter_context(send(gateway, upload[:-2]))
    assert gateway.status() == 200

    gateway.signal_all(signal.SIGSTOP)
    time.sleep(5)
    gateway.signal_all(signal.SIGCONT)
    time.sleep(0.1)

    sender.sendall(b"\r\n")
    uploader.sendall(upload[-2:])
    assert read_reply(sender)[0] == read_reply(uploader)[0] == 200
    with gateway.http.stream("GET", location) as resumed:
        assert Streamed.of(read_events(resumed)).ids == chain([5], 45)
    assert Streamed.of(read_events(stream)).ids == chain([5], 45)
    assert gateway.metric("tokenwire_failovers_total") == 0


def test_a_signal_ends_a_gateway_that_is_still_waiting(new_engine):
    with tokenwire("--upstream", new_engine(start=False).url) as gateway:
        gateway.ready("/health/live").signal_all(signal.SIGTERM)
        assert gateway.exit_code(30) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--host", "0.0.0.0"], "--allow-anonymous"),
        (["--port", "tcp://10.0.0.1:80"], "TOKENWIRE_PORT"),
        (["--max-hold", "nan"], "TOKENWIRE_MAX_HOLD): Input should be a finite number"),
        (["--upstream", "ftp://localhost"], "expected http://"),
        (["--upstream", "localhost:1", "--engine", "local"], "not both"),
        (["--engine", "local", "--port", "0", "--", "--tensor-parallel-size", "2"], "vLLM's"),
    ],
)
def test_wrong_options_get_one_line(arguments, words):
    result = run("serve", *arguments)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert words in result.stderr.splitlines()[-1]


def test_another_vllm_version_is_pointed_to_upstream(monkeypatch):
    monkeypatch.setattr(installed.metadata, "version", lambda name: "0.37.1")
    with pytest.raises(StartupError, match=r"0\.37\.1.*--upstream"):
        installed.check_version()


def test_tokens(toy_folder, toy):
    ids = toy.encode("철")
    by_text = run("tokens", "--model", toy_folder, "철").stdout
    rows = [line.split() for line in by_text.splitlines()[2:5]]
    assert rows == [
        [str(ids[1]), "ec", "''"],
        [str(ids[2]), "b2", "''"],
        [str(ids[3]), "a0", "'철'"],
    ]
    assert run("tokens", "--model", toy_folder, "--ids", str(ids)).stdout == by_text
    assert "'x' is not one" in run("tokens", "--ids", "1,x").stderr


def test_a_resumable_stream_waits_for_its_reader_after_sigterm(new_engine, new_gateway):
    engine, released = new_engine(), threading.Event()
    engine.script = lambda body: held(chained(body), 2, released)
    gateway = new_gateway([engine])
    body = {"prompt": [5], "max_tokens": 10, "resumable": True}
    with gateway.http.stream("POST", "/v1/generate", json=body) as response:
        location = response.headers["location"]
    gateway.signal_all(signal.SIGTERM)
    eventually(lambda: gateway.status() == 503)
    released.set()
    with pytest.raises(subprocess.TimeoutExpired):
        gateway.exit_code(1)
    with gateway.http.stream("GET", location) as response:
        assert Streamed.of(read_events(response)).ids == chain([5], 10)
    assert gateway.exit_code(30) == 0
