"""Two tiers. The engine tier is a tokenwire over a scripted engine."""

import signal
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from gateway.engines.base import EngineRequest, Fault, Sampling
from gateway.engines.link_messages import VERSION, Hello, Step
from harness.scripted import HANG, chain, chained
from harness.servers import eventually
from tests.support.sse import generate, refusal


def open_link(server, version=VERSION, **options):
    url = f"ws://127.0.0.1:{server.port}/v1/link?version={version}"
    return connect(url, proxy=None, max_size=None, close_timeout=0.1, **options)


def submit(link, request_id="a", prompt=(5,), **sampling):
    request = EngineRequest(id=request_id, prompt=prompt, sampling=Sampling(**sampling))
    link.send(msgspec.msgpack.encode([request]))


def next_step(link):
    return msgspec.msgpack.decode(link.recv(30), type=Step)


def test_gateways_share_an_engine_and_its_defaults(gateway, engine, new_gateway):
    fronts = [new_gateway([gateway]) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda i: generate(fronts[i % 2], prompt=[i], max_tokens=20), range(8))
    assert [reply.ids for reply in replies] == [chain([i], 20) for i in range(8)]
    assert engine.last["sampling_params"]["top_p"] == 0.9
    eventually(lambda: gateway.metric("tokenwire_streams") == 0)


def test_another_version_is_told_ours_and_closed(gateway):
    with open_link(gateway, VERSION + 1) as link:
        assert msgspec.msgpack.decode(link.recv(), type=Hello).version == VERSION
        with pytest.raises(ConnectionClosed):
            link.recv(30)


@pytest.mark.parametrize(
    "bad",
    [{"prompt": [-1]}, {"prompt": [10**6]}, {"prompt": []}, {"prompt": [5] * 4096}, {"temperature": 9.0},
     {"logit_bias": {10**6: 1.0}}, {"logprobs": -1}, {"structured_outputs": {"other": "a"}},
     {"structured_outputs": {"regex": "a", "json_object": True}}, {"allowed_token_ids": []}, {"allowed_token_ids": [10**6]}, {"max_tokens": 0}],
    ids=lambda bad: str(bad)[:30],
)  # fmt: skip
def test_the_link_validates_as_a_route_does(gateway, engine, bad):
    with open_link(gateway) as link:
        link.recv()
        submit(link, **{"max_tokens": 1} | bad)
        assert next_step(link).deltas[0].failure.fault is Fault.REFUSED
        submit(link, max_tokens=1)
        assert next_step(link).deltas[0].token_ids == chain([5], 1)


@pytest.mark.parametrize("last_words", [None, b"\xc1 not msgpack", "text"])
def test_a_lost_link_aborts_its_requests(gateway, engine, last_words):
    engine.script = [HANG]
    with open_link(gateway) as link:
        submit(link, max_tokens=5)
        eventually(lambda: engine.running == 1)
        if last_words:
            link.send(last_words)
            eventually(lambda: engine.running == 0)
    eventually(lambda: engine.running == 0 == gateway.metric("tokenwire_streams"))


def test_keys_and_limits(new_engine, new_gateway):
    engine = new_engine()
    back = new_gateway([engine], "--api-key", "k", "--max-streams", "1")
    with pytest.raises(InvalidStatus, match="403"):
        open_link(back)
    front = new_gateway([back], "--upstream-api-key", "k")
    assert generate(front, prompt=[5], max_tokens=1).ids == chain([5], 1)
    engine.script = [HANG]
    refusal(front.http.post("/v1/generate", json={"prompt": [5], "n": 2, "stream": False}), 503)


def test_a_gateway_that_stops_reading_stalls_no_other_and_is_dropped(new_engine, new_gateway):
    engine = new_engine()
    back = new_gateway([engine], "--reader-timeout", "2")
    flood = [[300] * 100] * 39 + [HANG]
    engine.script = lambda body: flood if body["token_ids"] == [9] else [1]
    engine.core_frozen = True  # Or the link may be dropped before the last request has begun.
    with open_link(back, max_queue=1) as stuck:
        for number in range(12):  # About 14 MB, which is more than the kernel holds.
            submit(stuck, str(number), prompt=[9], max_tokens=4000, logprobs=24)
        eventually(lambda: len(engine.requests) == 12, 60)
        engine.core_frozen = False
        eventually(lambda: generate(back, prompt=[5]).ids == [1] and not engine.running, 60, 0.2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_streams_outlive_an_engine_tier(new_engine, new_gateway, number):
    def script(body):
        """The long stream stays open until it is moved."""
        is_first = body["sampling_params"]["max_tokens"] == 80
        return [*chained(body)[:5], HANG] if is_first else chained(body)

    engines = [new_engine(), new_engine()]
    for engine in engines:
        engine.script = script
    backs = [new_gateway([engine], "--drain-timeout", "0.3") for engine in engines]
    front = new_gateway(backs, "--health-timeout", "2")
    with ThreadPoolExecutor() as pool, front:  # After a failure, only its end frees the thread.
        reply = pool.submit(generate, front, prompt=[5], max_tokens=80)
        eventually(lambda: front.metric("tokenwire_completion_tokens_total") == 5)
        (busy,) = [i for i, engine in enumerate(engines) if engine.requests]
        backs[busy].signal_all(number)
        if number == signal.SIGTERM:
            eventually(lambda: "Draining" in backs[busy].log)
        assert generate(front, prompt=[5], max_tokens=2).ids == chain([5], 2)
        assert reply.result().ids == chain([5], 80)
    assert len(engines[busy].requests) == 1 or number != signal.SIGTERM


def test_requests_just_after_a_link_drops_do_not_hang(new_engine, new_gateway):
    back = new_gateway([new_engine()])
    front = new_gateway([back])
    back.signal_all(signal.SIGKILL)
    for _ in range(20):
        response = front.http.post("/v1/generate", json={"prompt": [5], "stream": False})
        assert response.status_code in (502, 503)
