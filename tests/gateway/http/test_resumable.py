import json
import signal
import threading
from itertools import islice

import pytest

from harness.scripted import HANG, chain, chained, held, paced
from harness.servers import eventually, free_port
from tests.support.raw import memory_under, read_reply, send
from tests.support.sse import Streamed, read_events, refusal

BODY = {"prompt": [5], "max_tokens": 30, "resumable": True}


def start_and_drop(gateway, count=3, headers=None, **body):
    with gateway.http.stream("POST", "/v1/generate", json=BODY | body, headers=headers) as response:
        return response.headers["location"], list(islice(read_events(response), count))


def resume(gateway, location, last):
    with gateway.http.stream("GET", location, headers={"last-event-id": last}) as response:
        assert response.status_code == 200
        return list(read_events(response))


@pytest.fixture
def slow(engine):
    engine.script = lambda body: paced(chained(body), 0.01)


def test_a_stream_goes_on_where_it_was_dropped(gateway, slow):
    location, first = start_and_drop(gateway)
    events = first + resume(gateway, location, first[-1]["id"])
    assert [event["id"] for event in events] == [str(i) for i in range(1, 32)]
    assert Streamed.of(events).ids == chain([5], 30)
    assert resume(gateway, location, "") == events
    assert gateway.http.get(location, headers={"last-event-id": "31"}).status_code == 204
    for wrong in ("32", "x", "-1"):
        refusal(gateway.http.get(location, headers={"last-event-id": wrong}))
    assert location.rpartition("/")[2] not in gateway.log + gateway.http.get("/metrics").text


def test_delete_cancels(gateway, engine):
    engine.script = [7, HANG]
    location, _ = start_and_drop(gateway, 1)
    with gateway.http.stream("GET", location) as reader:
        assert gateway.http.delete(location).status_code == 204
        assert Streamed.of(read_events(reader)).error["code"] == "cancelled"
    eventually(lambda: engine.running == 0)
    refusal(gateway.http.get(location), 404)


def test_the_address_is_the_credential_and_time_and_bytes_are_bounded(new_engine, new_gateway):
    engine = new_engine()
    limits = ("--resume-timeout", "3", "--resume-bytes", "160000")
    gateway = new_gateway([engine], "--api-key", "k", *limits)
    key = {"authorization": "Bearer k"}
    engine.script = lambda body: paced(chained(body), 0.002)
    location, _ = start_and_drop(gateway, 500, key, max_tokens=200)
    assert len(resume(gateway, location, "198")) == 3
    assert refusal(gateway.http.get(location), 410).code == "events_dropped"

    engine.script = [7, HANG]
    location, _ = start_and_drop(gateway, 1, key)
    assert engine.running == 1
    eventually(lambda: engine.running == 0, timeout=15)  # The default would take a minute.
    refusal(gateway.http.get(location), 404)


def test_any_replica_reaches_the_holder(gateway, engine, slow, new_gateway):
    port = free_port()
    peers = ("--peers", f"dns+http://localhost:{port}")
    holder = new_gateway([engine], *peers, "--replica-address", "127.0.0.1", port=port)
    other = new_gateway(
        [engine], *peers, "--replica-address", "127.0.0.2", port=port, host="127.0.0.2"
    )
    location, first = start_and_drop(holder)
    assert Streamed.of(first + resume(other, location, "3")).ids == chain([5], 30)
    assert other.http.get(location, headers={"last-event-id": "31"}).status_code == 204
    assert other.http.delete(location).status_code == 204
    refusal(other.http.get(location), 404)


def test_a_wait_for_the_engine_does_not_count_as_unread(new_engine, new_gateway):
    engine = new_engine()
    engine.script = [1.0, 7, 1]
    gateway = new_gateway([engine], "--resume-timeout", "0.3", "--keep-alive", "0.4")
    assert Streamed.of(start_and_drop(gateway, None, priority=1)[1]).ids == [7, 1]


@pytest.mark.parametrize("outcome", ["ok", "cancelled"])
def test_a_stream_is_accounted_once_when_it_ends(new_engine, new_gateway, outcome):
    engine = new_engine()
    engine.script = [7, 0.5, [8] * 29] if outcome == "ok" else [7, 0.5, [8] * 9, HANG]
    gateway = new_gateway([engine], "--api-key", "k")
    location, _ = start_and_drop(gateway, 1, {"authorization": "Bearer k"})
    for _ in range(2):
        with gateway.http.stream("GET", location) as response:
            assert len(list(islice(read_events(response), 2))) == 2
    gateway.http.delete(location)
    eventually(lambda: '"DELETE"' in gateway.log)
    lines = [json.loads(line) for line in gateway.log.splitlines() if line.startswith("{")]
    (line,) = [line for line in lines if "completion_tokens" in line]
    assert line["key"] and (line["route"], line["outcome"]) == ("/v1/generate", outcome)
    assert line["completion_tokens"] == (30 if outcome == "ok" else 10)
    assert gateway.metric("tokenwire_requests_total", route="/v1/generate") == 1


def test_a_burst_of_readers_gets_pieces_and_only_eight_stay(new_engine, new_gateway, stack):
    engine = new_engine()
    engine.context, engine.script = 10**6, [[7] * 10] * 1200
    gateway = new_gateway([engine])
    location, _ = start_and_drop(gateway, 1, max_tokens=12_000, top_logprobs=20)
    eventually(lambda: gateway.metric("tokenwire_streams") == 0, 60)
    readers = [stack.enter_context(send(gateway, receive_buffer=1 << 16)) for _ in range(40)]
    assert gateway.status() == 200
    with memory_under(gateway, 30):
        gateway.signal_all(signal.SIGSTOP)  # So that all the requests are read in one pass.
        for reader in readers:
            reader.sendall(f"GET {location} HTTP/1.1\r\n\r\n".encode())
        gateway.signal_all(signal.SIGCONT)
        whole = 0
        for reader in readers:
            try:
                whole += read_reply(reader)[1].count(b'"token_id":7,') == 12_000
            except ConnectionResetError:
                continue
    assert whole == 8


@pytest.mark.parametrize("greedy", [["a"], ["a", "b", "c"]])
def test_a_key_keeps_its_events_and_room_whatever_others_do(new_engine, new_gateway, greedy):
    engine = new_engine()
    keys = ",".join([*greedy, "modest"])
    gateway = new_gateway([engine], "--api-key", keys, "--resume-bytes", "1600000")
    modest = {"authorization": "Bearer modest"}
    released = threading.Event()
    engine.script = lambda body: held([7, *[[8] * 10] * 30], 1, released)
    large = BODY | {"max_tokens": 301, "top_logprobs": 20}
    for name in greedy * (24 // len(greedy)):
        key = {"authorization": f"Bearer {name}"}
        with gateway.http.stream("POST", "/v1/generate", json=large, headers=key):
            pass
    first, _ = start_and_drop(gateway, 1, modest, max_tokens=301)
    released.set()
    eventually(lambda: gateway.metric("tokenwire_streams") == 0, 60)
    assert refusal(gateway.http.post("/v1/generate", json=large, headers=key), 503)

    engine.script = chained
    second, _ = start_and_drop(gateway, 1, modest)
    assert len(Streamed.of(resume(gateway, first, "0")).ids) == 301
    assert Streamed.of(resume(gateway, second, "0")).ids == chain([5], 30)
