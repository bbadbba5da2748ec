import json
import signal

import pytest

from harness.servers import MODEL, eventually, standin, tokenwire, vllm_serve
from tests.support.contract import EngineContract
from tests.support.sse import Streamed, generate, read_events, refusal

pytestmark = pytest.mark.vllm


class TestVllm(EngineContract):
    def check_engine_is_idle(self, server):
        ours = server.way in ("in process", "link")
        name = "tokenwire_engine_running" if ours else "vllm:num_requests_running"

        def is_idle():
            generate(server, prompt=[5], max_tokens=1)  # The scheduler reports only when it steps.
            return server.engine.metric(name) == 0

        eventually(is_idle)


def test_settings_reach_the_worker(server):
    sampling = {
        "max_tokens": 2, "min_tokens": 1, "temperature": 0.5, "top_p": 0.25, "top_k": 3, "min_p": 0.125,
        "seed": 9, "presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.5,
    }  # fmt: skip
    generate(server, prompt=[500, 501], **sampling)
    record = json.loads(server.trace.read_text().splitlines()[-1])
    assert record["prompt"] == [500, 501]
    assert record["params"].items() >= sampling.items()


def test_logit_bias_arrives_or_is_refused(server):
    body = {"prompt": [500], "max_tokens": 1, "logit_bias": {"7": 2}}
    response = server.http.post("/v1/generate", json=body)
    if server.way == "rust":
        assert "logit_bias" in refusal(response).message
    else:
        assert json.loads(server.trace.read_text().splitlines()[-1])["params"]["logit_bias"] == {
            "7": 2
        }


def test_cached_tokens(server):
    def cached(**more):
        body = {"prompt": list(range(2000, 2300)), "max_tokens": 2} | more
        return generate(server, **body).usage["prompt_tokens_details"]["cached_tokens"]

    assert cached(n=3) == 0
    assert 256 <= cached() == cached(max_tokens=1) < 300
    assert cached(cache_salt="other") == 0


def test_eos_and_the_cap_on_logprobs(server):
    reply = generate(server, prompt=[500, 2, 501])
    assert (reply.ids, reply.ending) == ([500, 2], ("stop", None))
    assert generate(server, prompt=[500, 2], ignore_eos=True, max_tokens=3).ids == [500, 2, 500]
    refusal(server.http.post("/v1/generate", json={"prompt": [500], "top_logprobs": 21}))


def test_a_grammar_is_applied(server, load):
    """The stand-in repeats the prompt, and vLLM fails a request that breaks its grammar."""
    ask = {"response_format": {"type": "json_object"}}
    good = [*load(MODEL).encode('{"a": 1}'), 2]
    assert generate(server, prompt=good, **ask).text == '{"a": 1}'
    bad = server.http.post("/v1/generate", json=ask | {"prompt": "not json", "stream": False})
    refusal(bad, 502)
    assert server.status() == 200


def test_a_dead_core_fails_every_stream_and_the_process():
    with tokenwire(MODEL, "--engine", "vllm", env=standin()) as server:
        body = {"prompt": [500], "max_tokens": 5000}
        with server.ready().http.stream("POST", "/v1/generate", json=body) as response:
            (core,) = [process for process in server.family() if "EngineCore" in process.name()]
            core.send_signal(signal.SIGKILL)
            assert Streamed.of(read_events(response)).error["code"] == "engine_failed"
        assert server.exit_code() == 1


def test_a_server_without_the_flag_is_told_which():
    with (
        vllm_serve(scale_out=False, rust=True) as engine,
        tokenwire("--upstream", engine.url) as gateway,
    ):
        assert gateway.exit_code(300) == 1
        assert "--enable-scale-out" in gateway.log
