"""What `vllm serve` does outside its core: limits, traces, signals and the log."""

import contextlib
import json
import signal
import sys

import psutil
import pytest

from harness.servers import MODEL, PATIENT, Process, eventually, free_port, standin, tokenwire
from tests.support.otlp import Collector
from tests.support.sse import Streamed, generate, read_events, refusal
from tests.support.vllm_processes import are_gone, named

pytestmark = pytest.mark.vllm

CAP = 3000
ENDLESS = {"prompt": [500], "max_tokens": CAP}
SHORT = {"prompt": [500], "max_tokens": 1, "stream": False}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def limited(collector, tmp_path_factory):
    """Runs two requests at a time, with standard output in a file. The last test ends it."""
    output, port = tmp_path_factory.mktemp("log") / "stdout", free_port()
    command = ["sh", "-c", 'exec "$@" >"$0"', output, sys.executable, "-m", "gateway"]
    command += ["serve", MODEL, "--port", port, "--engine", "vllm", "--drain-timeout", 600, "--"]
    command += ["--max-num-seqs", 2, "--max-num-queued-reqs", 4, "--max-num-queued-tokens", 100]
    command += ["--override-generation-config", json.dumps({"max_new_tokens": CAP})]
    command += ["--otlp-traces-endpoint", f"{collector.url}/v1/traces"]
    command += ["--kv-sharing-fast-prefill"]
    env = collector.env | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    with Process(command, port, standin(step_ms=2) | env) as server:
        server.output = output
        yield server.ready()


@pytest.fixture(scope="module")
def front(limited, collector):
    with tokenwire("--upstream", limited.url, *PATIENT, env=collector.env) as gateway:
        yield gateway.ready()


def post(server, body):
    return server.http.post("/v1/generate", json=body)


def test_max_new_tokens_is_a_cap(limited, front):
    for server in (limited, front):
        body = {"prompt": [500], "max_tokens": CAP + 9, "min_tokens": CAP + 1}
        assert f"at most {CAP}" in refusal(post(server, body)).message


def test_max_num_queued_reqs(limited):
    with limited.http.stream("POST", "/v1/generate", json=ENDLESS | {"n": 3}):
        for stream in (False, True):
            too_many = post(limited, SHORT | {"n": 2, "stream": stream})
            assert "--max-num-queued-reqs" in refusal(too_many, 503).message
    eventually(lambda: post(limited, SHORT | {"n": 4}).status_code == 200)
    assert limited.status() == 200


def test_max_num_queued_tokens_counts_prompts_until_their_first_id(limited):
    long = ENDLESS | {"prompt": [500] * 100}
    with limited.http.stream("POST", "/v1/generate", json=long | {"n": 2}) as running:
        events = read_events(running)
        assert any(event["data"]["index"] == 1 for event in events)
        with limited.http.stream("POST", "/v1/generate", json=long) as waiting:
            assert waiting.status_code == 200
            assert "--max-num-queued-tokens" in refusal(post(limited, SHORT), 503).message
    eventually(lambda: post(limited, SHORT).status_code == 200)


@pytest.mark.parametrize("logprobs", [0, 1])
def test_fast_prefill_refuses_prompt_scores(limited, logprobs):
    body = {"prompt": [500, 501], "logprobs": logprobs, "max_tokens": 1}
    assert limited.http.post("/v1/completions", json=body).status_code == 200
    scored = limited.http.post("/v1/completions", json=body | {"echo": True})
    assert "--kv-sharing-fast-prefill" in refusal(scored).message


@pytest.mark.parametrize(("number", "ending"), [(1, {"max_tokens": 3}), (2, {"stop": " c"})])
def test_vllms_span_is_the_child_of_the_gateways(limited, collector, number, ending):
    trace, parent = f"{number:032x}", "00f067aa0ba902b7"
    headers = {"traceparent": f"00-{trace}-{parent}-01", "tracestate": "a=1", "x-request-id": "r"}
    generate(limited, headers, prompt="a b c d", **ending)
    theirs, ours = sorted(collector.wait_for(trace, 2), key=lambda span: span.name)
    assert (ours.name, ours.parent_id) == (f"text_completion {MODEL}", parent)
    assert (theirs.name, theirs.parent_id, theirs.trace_state) == ("llm_request", ours.id, "a=1")
    values = theirs.attributes
    assert values["gen_ai.request.id"].startswith("r-")
    assert values["gen_ai.usage.prompt_tokens"] == ours.attributes["gen_ai.usage.input_tokens"] == 4
    assert values["gen_ai.usage.completion_tokens"] == 3
    assert 0 <= values["gen_ai.latency.time_in_queue"] < 60


def test_a_trace_crosses_the_link(front, collector):
    trace = "3" * 32
    generate(front, {"traceparent": f"00-{trace}-{'4' * 16}-01"}, prompt=[500], max_tokens=2)
    children = {span.parent_id: span for span in collector.wait_for(trace, 3)}
    linked = children[children["4" * 16].id]
    assert linked.attributes["gen_ai.usage.output_tokens"] == 2
    assert children[linked.id].name == "llm_request"


def test_ctrl_c_drains_and_standard_output_is_only_ours(limited):
    family = limited.family()
    with limited.http.stream("POST", "/v1/generate", json=ENDLESS | {"max_tokens": 5000}) as reply:
        limited.signal_all(signal.SIGHUP)
        limited.signal_all(signal.SIGINT)
        streamed = Streamed.of(read_events(reply))
    assert (streamed.error, len(streamed.ids)) == (None, CAP)
    assert limited.exit_code() == 0
    eventually(lambda: are_gone(family), 60)

    lines = [json.loads(line) for line in limited.output.read_text().splitlines()]
    assert [line["status"] for line in lines if line["route"] == "/v1/generate"][-1] == 200
    assert "EngineCore" in limited.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_during_loading_leaves_nothing(number):
    with tokenwire(MODEL, "--engine", "vllm", env=standin()) as server:
        # The first is a core that has its own handlers, the second one that still imports vLLM.
        word = "EngineCore" if number == signal.SIGTERM else "spawn_main"
        (core,) = eventually(lambda: named(server, word), 300)
        family = server.family()
        try:
            if number == signal.SIGTERM:
                core.suspend()  # Or it might finish loading first.
            assert server.status() == 503
            server.process.send_signal(number)
            eventually(lambda: are_gone(family), 30)
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
