"""How the `OTEL_*` variables turn traces on, and how spans leave a real process."""

import os
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from gateway.errors import StartupError
from gateway.tracing import export
from gateway.tracing.context import NO_TRACE
from gateway.tracing.startup import start_export
from harness.servers import eventually
from tests.support.memory_gateway import MemoryGateway
from tests.support.otlp import Collector
from tests.support.sse import generate

TRACE, PARENT = "c" * 32, "d" * 16
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:9"}


def start(env):
    with mock.patch.dict(os.environ, env, clear=True):
        return start_export()


def end_a_span(started):
    started.tracer.start(NO_TRACE).end("ok", is_failure=False)


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"OTEL_SERVICE_NAME": "a", "OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        ENDPOINT | {"OTEL_SDK_DISABLED": "True"},
        ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_traces_are_off(env):
    assert start(env) is None


@pytest.mark.slow
def test_off_the_sdk_is_not_loaded():
    code = "import sys, gateway.server.lifecycle as l; l.start_export(); print(*sys.modules)"
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()
    assert "gateway.tracing.startup" in loaded
    assert not {"opentelemetry.sdk", "grpc", "gateway.tracing.spans"} & set(loaded)


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ({"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"}, "http/protobuf or grpc"),
        ({"OTEL_TRACES_EXPORTER": "console, zipkin"}, "opentelemetry-exporter-zipkin"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size"),
    ],
)
def test_what_cannot_be_done_is_refused_at_the_start(env, advice):
    with pytest.raises(StartupError, match=advice):
        start(ENDPOINT | env)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_standard_variables_apply(protocol):
    with Collector(protocol) as collector:
        more = {
            "OTEL_EXPORTER_OTLP_HEADERS": "x-token=dummy%20key",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
            "OTEL_SERVICE_NAME": "front",
            "OTEL_RESOURCE_ATTRIBUTES": "zone=b",
        }
        for sampler in ("always_off", "always_on"):
            started = start(collector.env | more | {"OTEL_TRACES_SAMPLER": sampler})
            end_a_span(started)
            started.close()
        (span,) = eventually(lambda: collector.spans)
    assert span.resource.items() >= {"service.name": "front", "zone": "b"}.items()
    assert collector.headers[0]["x-token"] == "dummy key"


def test_a_collector_that_refuses_costs_one_line(caplog):
    with Collector() as collector:
        collector.status = 401
        started = start(collector.env | {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1"})
        for _ in range(10):
            end_a_span(started)
        started.close()
    (line,) = eventually(
        lambda: [r for r in caplog.records if r.name == export.__name__ and "401" in r.message]
    )
    assert line.levelname == "WARNING"


def test_a_collector_that_hangs_holds_up_no_stream_and_no_exit(toy, monkeypatch, caplog):
    monkeypatch.setattr(export, "FLUSH_SECONDS", 0.01)
    before = set(threading.enumerate())
    with Collector() as collector:
        collector.is_answering.clear()
        small = {"OTEL_BSP_MAX_QUEUE_SIZE": "2", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1"}
        started = start(collector.env | small | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600000"})
        with MemoryGateway(toy, tracer=started.tracer) as gateway:
            for _ in range(10):
                assert len(generate(gateway, prompt=[5], max_tokens=2).ids) == 2
        started.close()
        assert "has not taken the last spans" in caplog.text
        collector.is_answering.set()
        eventually(lambda: not [t for t in set(threading.enumerate()) - before if "Otel" in t.name])


def test_fastapi_adds_no_span_under_a_global_provider(toy, monkeypatch):
    """vLLM sets one, where it runs in the gateway's process."""
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor := mock.Mock())
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    with MemoryGateway(toy) as gateway:
        assert gateway.http.get("/v1/streams/secret").status_code == 404
    processor.on_start.assert_not_called()


def test_a_trace_runs_through_two_processes_which_flush_as_they_exit(new_engine, new_gateway):
    with Collector() as collector:
        env = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
        engine = new_engine()
        back = new_gateway([engine], env=env | {"OTEL_SERVICE_NAME": "back"})
        front = new_gateway([back], env=env)
        headers = [*TRACED.items(), ("tracestate", "a=1"), ("tracestate", "b=2")]
        generate(front, [*headers, ("x-request-id", 'my"id')], prompt=[5], max_tokens=2, n=2)
        assert not collector.spans
        for server in (front, back):
            server.process.send_signal(signal.SIGTERM)
            assert server.exit_code() == 0
        outer, *inner = collector.wait_for(TRACE, 3)

    assert (outer.resource["service.name"], outer.parent_id) == ("tokenwire", PARENT)
    assert [(s.resource["service.name"], s.parent_id) for s in inner] == [("back", outer.id)] * 2
    assert {h["traceparent"] for h in engine.headers} == {f"00-{TRACE}-{s.id}-01" for s in inner}
    assert [h["tracestate"] for h in engine.headers] == ["a=1,b=2"] * 2
    request_ids = {h["x-request-id"] for h in engine.headers}
    assert [request_id[:8] for request_id in request_ids] == ["my%22id-"] * 2
