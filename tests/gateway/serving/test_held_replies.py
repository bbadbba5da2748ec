"""What clients and operators see of a request that is held, on every route and sink."""

import json
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.engines.base import CacheReport
from gateway.scheduling.scheduler import Figures
from gateway.server import drain
from harness.scripted import HANG
from tests.support.memory_engine import REFUSE
from tests.support.one_at_a_time import one_at_a_time
from tests.support.sse import Streamed, read_events, refusal

END = 3
NATIVE = {"prompt": [5], "max_tokens": 4}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
RESPONSE = {"input": "Hi", "max_output_tokens": 16}
STREAM = {"stream": True}
STREAMS = {
    "native": ("/v1/generate", NATIVE),
    "resumable": ("/v1/generate", NATIVE | {"resumable": True}),
    "completions": ("/v1/completions", NATIVE | STREAM),
    "chat": ("/v1/chat/completions", CHAT | STREAM),
    "conversation": ("/conversations/a/v1/chat/completions", CHAT | STREAM),
    "messages": ("/v1/messages", CHAT | STREAM | {"model": "toy"}),
    "responses": ("/v1/responses", RESPONSE | STREAM),
    "background": ("/v1/responses", RESPONSE | STREAM | {"background": True}),
}


@pytest.fixture
def new_gateway(stack, toy, caplog):
    yield lambda **settings: stack.enter_context(one_at_a_time(toy, **settings))
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def gateway(new_gateway):
    return new_gateway()


def occupy(gateway):
    """A reply that makes all later ones wait until it is disconnected."""
    (engine,) = gateway.engines
    script, engine.script = engine.script, [7, HANG]
    reply = gateway.start("/v1/generate", NATIVE)
    engine.script = script
    return reply


def until(gateway, condition):
    """Part of a request's way may be through a thread."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        gateway.settle()


def hold(gateway, path, body):
    dispatcher = gateway.parts.models.default.dispatcher
    before, reply = dispatcher.held, gateway.start(path, body)
    until(gateway, lambda: dispatcher.held > before)
    return reply


def metrics(gateway):
    families = text_string_to_metric_families(gateway.call(gateway.parts.metrics.render).decode())
    values = {}
    for sample in (sample for family in families for sample in family.samples):
        labels = [value for name, value in sample.labels.items() if name != "model"]
        values[" ".join([sample.name.removeprefix("tokenwire_"), *labels])] = sample.value
    return values


@pytest.mark.parametrize("more", [{}, {"priority": 1}], ids=["checked", "for the engine to check"])
@pytest.mark.parametrize("route", STREAMS)
def test_a_held_stream_gets_headers_and_keep_alives_and_is_logged(gateway, route, more):
    path, body = STREAMS[route]
    running, held = occupy(gateway), hold(gateway, path, body | more)
    gateway.pass_time(1)
    assert held.status == 200
    for _ in range(3):
        before = len(held.body)
        for _ in range(11):
            gateway.pass_time(1)
        assert len(held.body) > before
    assert len(gateway.engines[0].requests) == 1

    running.disconnect()
    held.finish()
    assert "held_seconds" not in gateway.lines[0]
    assert gateway.lines[1].items() >= {"outcome": "ok", "held_seconds": 34}.items()
    assert gateway.lines[1]["completion_tokens"] > 0


def test_an_engines_refusal_after_a_hold_is_an_event_or_a_collected_replys_status(gateway, engine):
    engine.script = [REFUSE]
    running, body = occupy(gateway), NATIVE | {"response_format": {"type": "json_object"}}
    stream, collected = hold(gateway, "/v1/generate", body), hold(gateway, "/v1/completions", body)
    gateway.pass_time(20)
    assert collected.status is None
    running.disconnect()
    assert Streamed.of(read_events(stream.finish())).error["code"] == "engine_refused"
    assert refusal(collected.finish()).code == "engine_refused"


@pytest.mark.parametrize("stream", [True, False])
def test_a_held_request_counts_toward_the_limits_until_its_client_leaves(new_gateway, stream):
    gateway = new_gateway(max_streams=101)
    running = occupy(gateway)
    memory = gateway.parts.budget.held
    held = hold(gateway, "/v1/completions", NATIVE | {"stream": stream, "n": 100})
    assert gateway.parts.budget.held > memory
    assert refusal(gateway.http.post("/v1/generate", json=NATIVE), 503).code == "overloaded"
    gateway.pass_time(5)

    held.disconnect()
    assert gateway.lines[-1].items() >= {"outcome": "disconnected", "held_seconds": 5}.items()
    assert (metrics(gateway)["held_requests"], gateway.parts.budget.held) == (0, memory)
    running.disconnect()
    assert (len(gateway.engines[0].requests), gateway.parts.admission.streams) == (1, 0)


def test_a_held_background_response_can_be_polled_and_cancelled(gateway, engine):
    running = occupy(gateway)
    started = hold(gateway, "/v1/responses", RESPONSE | {"background": True})
    until(gateway, lambda: started.body)
    gateway.pass_time(300)
    path = "/v1/responses/" + json.loads(started.body)["id"]
    assert gateway.http.get(path).json()["status"] in ("queued", "in_progress")
    assert gateway.http.post(f"{path}/cancel").json()["status"] == "cancelled"
    running.disconnect()
    assert len(engine.requests) == 1


@pytest.mark.parametrize("kind", ["conversation", "chain"])
def test_a_turn_that_is_held_past_the_stores_timeout_is_stored(new_gateway, monkeypatch, ids, kind):
    gateway = new_gateway(conversation_timeout=60)
    for module in ("memory_store", "memory_replies"):
        monkeypatch.setattr(f"gateway.conversations.{module}.monotonic", gateway.loop.time)
    gateway.engines[0].script = [*ids("up"), END]
    if kind == "conversation":
        path, name = "/conversations/a/v1/chat/completions", "a"
        first = gateway.http.post(path, json=CHAT).json()["choices"][0]["message"]
        body = {"messages": [*CHAT["messages"], first, *CHAT["messages"]]}
    else:
        path = "/v1/responses"
        name = gateway.http.post(path, json=RESPONSE).json()["id"]
        body = RESPONSE | {"previous_response_id": name}

    running, held = occupy(gateway), hold(gateway, path, body)
    for _ in range(40):
        gateway.pass_time(10)
    running.disconnect()
    assert held.finish().status_code == 200
    (branch,) = gateway.http.get(f"/conversations/{name}").json()["branches"]
    assert len(branch["turns"]) == 2
    for _ in range(7):
        gateway.pass_time(10)
    refusal(gateway.http.get(f"/conversations/{name}"), 404)


@pytest.fixture
def start_drain(gateway, monkeypatch):
    def start():
        monkeypatch.setattr(drain, "monotonic", gateway.loop.time)
        draining = drain.Drain(gateway.parts)
        draining.deadline = gateway.loop.time() + 60
        gateway.call(lambda: gateway.loop.create_task(draining.run()))

    return start


def test_a_drain_gives_running_streams_half_its_time_and_then_runs_the_held(gateway, start_drain):
    occupy(gateway)
    held = hold(gateway, "/v1/generate", NATIVE)
    start_drain()
    gateway.pass_time(29)
    assert not held.is_done
    gateway.pass_time(1)
    assert len(Streamed.of(read_events(held.finish())).ids) == 4


def test_a_drain_runs_held_requests_at_once_if_nothing_else_runs(gateway, start_drain):
    gateway.pool.scheduler._idle = lambda engines: []
    held = hold(gateway, "/v1/generate", NATIVE)
    start_drain()
    assert len(Streamed.of(read_events(held.finish())).ids) == 4


def test_the_metrics_show_holds_and_caches(gateway, engine):
    assert not [name for name in metrics(gateway) if "ratio" in name or "engine_cache" in name]
    running, held = occupy(gateway), hold(gateway, "/v1/generate", NATIVE)
    gateway.pass_time(400)
    assert metrics(gateway).items() >= {"held_requests": 1, "hold_seconds_count": 0}.items()
    running.disconnect()
    held.finish()

    engine.cache_report = lambda: CacheReport(1000, 70, 50, 0)
    gateway.pool.scheduler.figures = lambda: Figures(0, 1500, 1000)
    expected = {
        "held_requests": 0,
        "hold_seconds_sum": 400,
        "hold_seconds_bucket 300.0": 0,
        "hold_seconds_bucket 450.0": 1,
        "time_to_first_token_seconds_bucket 300.0": 1,
        "time_to_first_token_seconds_bucket 600.0": 2,
        "working_set_ratio": 1.5,
        "engine_prompt_tokens_total engine-0": 70,
        "engine_cached_tokens_total engine-0": 50,
        "engine_cache_capacity_tokens engine-0": 1000,
    }
    assert metrics(gateway).items() >= expected.items()
