"""What a request's span says, on every route and sink, as a collector gets it."""

import json
import os
import time
from unittest import mock

import msgspec
import pytest

from gateway.engines.base import Delta, EngineRequest, Sampling, TokenInfo
from gateway.engines.link_messages import PATH, VERSION
from gateway.tracing.context import NO_TRACE
from gateway.tracing.spans import MAX_EVENTS_OF_A_KIND, MAX_TEXT_LENGTH
from gateway.tracing.startup import start_export
from harness.scripted import HANG
from tests.support.memory_engine import BREAK, breaks_after
from tests.support.memory_gateway import MemoryGateway
from tests.support.one_at_a_time import one_at_a_time
from tests.support.otlp import Collector

END = 3
SECRET = "swordfish"
TRACE, PARENT = "a" * 32, "b" * 16
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
ENDING = {"max_tokens": 16, "stop_token_ids": [END]}
NATIVE = {"prompt": SECRET} | ENDING
CHAT = {"model": "toy", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 16}
RESPONSE = {"input": SECRET, "max_output_tokens": 16}
ROUTES = {
    "/v1/generate": ("text_completion", NATIVE | {"stop": SECRET}),
    "/v1/completions": ("text_completion", NATIVE),
    "/inference/v1/generate": ("text_completion", {"token_ids": [5], "sampling_params": ENDING}),
    "/v1/chat/completions": ("chat", CHAT),
    "/conversations/a/v1/chat/completions": ("chat", CHAT),
    "/v1/messages": ("chat", CHAT),
    "/v1/responses": ("chat", RESPONSE),
}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        with mock.patch.dict(os.environ, collector.env, clear=True):
            export = start_export()
        collector.tracer = export.tracer
        yield collector
        export.close()
        assert not [body for body in collector.bodies if SECRET.encode() in body]


@pytest.fixture(scope="module")
def _traced(collector, toy):
    with MemoryGateway(toy, tracer=collector.tracer) as gateway:
        yield gateway


@pytest.fixture
def gateway(_traced):
    _traced.pool.ready = _traced.new_engines(1)
    _traced.lines = []
    _traced.parts.request_log.add = _traced.lines.append
    return _traced


@pytest.fixture
def spans(collector):
    """Gives those that have ended since the last call. They arrive before one that ends now."""

    def take():
        last = collector.tracer.start(NO_TRACE)
        last.end("ok", is_failure=False)
        collector.wait_for(last.context.traceparent[3:35])
        taken, collector.spans = collector.spans[:-1], []
        return taken

    take()
    return take


def until(gateway, condition):
    """Part of a request's way may be through a thread."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        gateway.settle()


def test_a_chat_has_the_conventions_attributes(gateway, engine, spans):
    engine.script = [Delta("", [7], infos=[TokenInfo(0, [])], cached_tokens=2), 8, END]
    settings = {"temperature": 0.5, "top_k": 3, "seed": -7, "presence_penalty": 1, "n": 2}
    headers = TRACED | {"tracestate": "a=1", "x-request-id": "mine"}
    path = "/conversations/run-1/v1/chat/completions"
    reply = gateway.http.post(path, json=CHAT | settings, headers=headers).json()

    (span,) = spans()
    assert (span.name, span.is_server, span.has_failed) == ("chat toy", True, False)
    assert (span.trace_id, span.parent_id, span.trace_state) == (TRACE, PARENT, "a=1")
    assert span.events == [("first_token", {"tokenwire.engine": "engine-0"})]
    assert 0 < span.attributes.pop("gen_ai.response.time_to_first_chunk") < span.seconds
    assert span.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "tokenwire",
        "gen_ai.conversation.id": "run-1",
        "gen_ai.request.model": "toy",
        "gen_ai.request.stream": False,
        "gen_ai.request.choice.count": 2,
        "gen_ai.request.max_tokens": 16,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.9,
        "gen_ai.request.top_k": 3.0,
        "gen_ai.request.seed": -7,
        "gen_ai.request.presence_penalty": 1.0,
        "gen_ai.request.frequency_penalty": 0.0,
        "gen_ai.response.model": "toy",
        "gen_ai.response.id": reply["id"],
        "gen_ai.response.finish_reasons": ["stop", "stop"],
        "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 6,
        "gen_ai.usage.cache_read.input_tokens": 2,
        "gen_ai.usage.reasoning.output_tokens": 0,
        "http.request.method": "POST",
        "http.route": "/conversations/{conversation_id}/v1/chat/completions",
        "http.response.status_code": 200,
        "tokenwire.request.id": "mine",
    }
    sent = {(r.traceparent, r.tracestate, r.client_id) for r in engine.requests}
    assert sent == {(f"00-{TRACE}-{span.id}-01", "a=1", "mine")}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", ROUTES)
def test_each_way_to_generate_has_one_span(gateway, engine, spans, ids, path, stream):
    engine.script = [*ids(SECRET[:4]), END]
    operation, body = ROUTES[path]
    reply = gateway.http.post(path, json=body | {"stream": stream}).raise_for_status()
    (span,) = spans()
    assert (span.name, span.parent_id) == (f"{operation} toy", "")
    assert span.trace_id == gateway.lines[0]["trace_id"]
    assert span.attributes["gen_ai.request.stream"] is stream
    assert span.attributes["gen_ai.usage.output_tokens"] == len(engine.script)
    assert span.attributes["gen_ai.response.finish_reasons"] == ["stop"]
    if (path, stream) != ("/v1/generate", True):  # Its events have no id.
        assert f'"{span.attributes["gen_ai.response.id"]}"' in reply.text


@pytest.mark.parametrize("stream", [True, False])
def test_a_call_is_a_finish_reason(gateway, engine, spans, ids, stream):
    call = json.dumps({"name": "f", "arguments": {"word": SECRET}})
    engine.script = [*ids(f"<tool_call>\n{call}\n</tool_call>"), END]
    more = {"tools": [{"type": "function", "function": {"name": "f"}}], "max_tokens": 200}
    gateway.http.post("/v1/chat/completions", json=CHAT | more | {"stream": stream})
    assert spans()[0].attributes["gen_ai.response.finish_reasons"] == ["tool_calls"]


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/generate", NATIVE | {"resumable": True}), ("/v1/responses", RESPONSE | {"background": True, "stream": True})],
)  # fmt: skip
def test_work_that_outlives_its_client_ends_the_span(gateway, engine, spans, path, body):
    engine.script = [7, 5.0, 8, END]
    reply = gateway.start(path, body)
    until(gateway, lambda: reply.body)
    reply.transport.abort = lambda: None
    reply.disconnect()
    assert not spans()
    gateway.pass_time(5)
    until(gateway, lambda: gateway.lines)
    (span,) = spans()
    assert span.attributes["gen_ai.usage.output_tokens"] == 3
    assert "error.type" not in span.attributes


def test_a_streams_credential_is_in_no_span(gateway, spans):
    address = gateway.http.post("/v1/generate", json=NATIVE | {"resumable": True}).headers[
        "location"
    ]
    gateway.http.get(address).raise_for_status()
    assert gateway.http.get(f"{address}/more").status_code == 404
    found = spans()
    assert [span.name for span in found[1:]] == ["GET /v1/streams/{stream_id}", "GET"]
    assert address.rpartition("/")[2] not in repr(found)


def test_probes_and_metrics_have_no_span(gateway, spans):
    for path in ("/health", "/metrics"):
        gateway.http.get(path, headers=TRACED).raise_for_status()
    assert not spans()


@pytest.mark.parametrize(
    ("more", "name", "error"),
    [
        ({SECRET: 1}, "chat", "unknown_field"),
        ({"model": "m" * 900}, "chat", "model_not_found"),
        ({"messages": [{"role": "user", "content": SECRET * 900}]}, "chat toy", "context_length_exceeded"),
    ],
)  # fmt: skip
def test_a_refusal_has_its_code_and_is_no_failure(gateway, spans, more, name, error):
    reply = gateway.http.post("/v1/chat/completions", json=CHAT | more)
    (span,) = spans()
    assert (span.name, span.has_failed) == (name, False)
    assert span.attributes["error.type"] == reply.json()["error"]["code"] == error
    assert span.attributes["http.response.status_code"] == reply.status_code
    assert len(span.attributes.get("gen_ai.request.model", "")) <= MAX_TEXT_LENGTH


def test_a_disconnect_ends_the_span(gateway, engine, spans):
    engine.script = [7, 8, HANG]
    gateway.start("/v1/generate", NATIVE).disconnect()
    (span,) = spans()
    assert (span.attributes["error.type"], span.has_failed) == ("disconnected", False)
    assert span.attributes["gen_ai.usage.output_tokens"] == 2


def test_failovers_name_their_engines(gateway, spans):
    gateway.pool.ready = gateway.new_engines(2)
    for engine in gateway.engines:
        engine.script = breaks_after(2)
    gateway.http.post("/v1/generate", json=NATIVE)
    (span,) = spans()
    assert (span.attributes["error.type"], span.has_failed) == ("engine_failed", True)
    assert [name for name, _ in span.events] == ["first_token", *["failover"] * 3]
    first, moved, _, failed = (values for _, values in span.events)
    one = first["tokenwire.engine"]
    (other,) = {"engine-0", "engine-1"} - {one}
    assert list(moved.values()) == ["moved", one, other, 0, 2]
    assert list(failed.values()) == ["failed", one, 0, 6]


def test_many_choices_make_few_events(gateway, spans):
    gateway.pool.ready = first, _ = gateway.new_engines(2)
    first.script = [BREAK]
    gateway.http.post("/v1/generate", json=NATIVE | {"n": 100, "max_tokens": 1})
    (span,) = spans()
    assert span.attributes["tokenwire.failovers"] == len(first.requests) > MAX_EVENTS_OF_A_KIND
    assert len(span.events) == MAX_EVENTS_OF_A_KIND + 1


def test_a_hold_of_several_choices_is_one_pair_of_events(collector, toy, spans):
    with one_at_a_time(toy, tracer=collector.tracer) as gateway:
        gateway.engines[0].script = [7, 3.0, END]
        gateway.start("/v1/generate", NATIVE)
        held = gateway.start("/v1/generate", NATIVE | {"n": 3})
        gateway.engines[0].script = [END]
        gateway.pass_time(3)
        held.finish()
    events = spans()[1].events
    assert [name for name, _ in events] == ["hold", "first_token", "hold_end"]
    assert events[2][1] == {"tokenwire.held_seconds": 3}


def test_a_span_names_the_team_and_the_adapter(collector, toy, spans, tmp_path):
    (teams := tmp_path / "teams.toml").write_text(f'[research]\nkeys = ["{SECRET}"]\n')
    with MemoryGateway(toy, tracer=collector.tracer, teams=teams) as gateway:
        gateway.engines[0].adapters = ["tuned"]
        for key in (SECRET, "wrong"):
            headers = {"authorization": f"Bearer {key}"}
            gateway.http.post("/v1/generate", json=NATIVE | {"model": "tuned"}, headers=headers)
    known, stranger = spans()
    assert (known.name, known.attributes["tokenwire.team"]) == ("text_completion tuned", "research")
    assert stranger.attributes["http.response.status_code"] == 401
    assert "tokenwire.team" not in stranger.attributes


def test_an_unsampled_trace_reaches_the_engine_and_no_collector(gateway, engine, spans):
    gateway.http.post(
        "/v1/generate", json=NATIVE, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"}
    )
    assert not spans()
    assert engine.last.traceparent.split("-")[1::2] == [TRACE, "00"]


def test_each_request_on_a_link_has_a_span_and_the_link_has_none(gateway, engine, spans):
    def request(name, **fields):
        sampling = Sampling(max_tokens=3)
        return EngineRequest(
            id=name[:3], sampling=sampling, client_id=name, **{"prompt": [5]} | fields
        )

    link = gateway.open_websocket(PATH, f"version={VERSION}")
    link.send(msgspec.msgpack.encode([request("whole", tracestate="a=1", **TRACED)]))
    link.send(msgspec.msgpack.encode([request("refused", prompt=[10**6])]))
    for name, script in (("broken", [BREAK]), ("aborted", [7, HANG])):
        engine.script = script
        link.send(msgspec.msgpack.encode([request(name, tracestate="\r\n", **TRACED)]))
    link.disconnect()

    found = spans()
    names = ("tokenwire.request.id", "error.type", "gen_ai.usage.output_tokens")
    assert [(*map(span.attributes.get, names), span.has_failed) for span in found] == [
        ("whole", None, 3, False),
        ("refused", "engine_refused", None, False),
        ("broken", "engine_failed", None, True),
        ("aborted", "disconnected", 1, False),
    ]
    whole, sent = found[0], engine.requests[0]
    assert (whole.name, whole.parent_id) == ("text_completion toy", PARENT)
    assert whole.attributes["gen_ai.response.finish_reasons"] == ["length"]
    assert (sent.traceparent, sent.tracestate) == (f"00-{TRACE}-{whole.id}-01", "a=1")
    assert engine.last.tracestate is None
    assert gateway.lines[0].items() >= {"request_id": "whole", "trace_id": TRACE}.items()


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("a=1 ,, b@c=x y", "a=1,b@c=x y"),
        ("a=1,a=2", None),
        ("a=1,B=2", None),
        ("a=é", None),
        ("a=" + "x" * 257, None),
        (",".join(f"k{i}=1" for i in range(33)), None),
        (",".join(f"k{i}={'x' * 256}" for i in range(32)), None),
    ],
    ids=["valid", "a key twice", "a bad key", "not ASCII", "a long value", "many", "huge"],
)
def test_a_bad_tracestate_is_left_out(gateway, _memory_gateway, caplog, is_on, given, passed):
    server = gateway if is_on else _memory_gateway
    server.pool.ready = (engine,) = server.new_engines(1)
    assert server.start("/v1/generate", NATIVE, TRACED | {"tracestate": given}).finish().is_success
    assert (engine.last.tracestate, engine.last.traceparent[3:35]) == (passed, TRACE)
    assert (engine.last.traceparent == TRACED["traceparent"]) is not is_on
    assert not caplog.records
