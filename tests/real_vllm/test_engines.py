import asyncio
import json

import pytest

from gateway.engines.link import LinkEngine
from gateway.engines.vllm_http import VllmHttpEngine
from harness.servers import MODEL, eventually, tokenwire, vllm_serve
from tests.gateway.engines.peers import opened, report_when
from tests.support.contract import EngineContract
from tests.support.sse import generate, refusal

pytestmark = pytest.mark.vllm

ENDLESS = {"prompt": [500], "max_tokens": 8000}
STANDIN_CACHE_TOKENS = 1 << 20


class TestVllm(EngineContract):
    def check_engine_is_idle(self, server):
        ours = server.way in ("in process", "link")
        name = "tokenwire_engine_running" if ours else "vllm:num_requests_running"

        def is_idle():
            generate(server, prompt=[5], max_tokens=1)  # The scheduler reports only when it steps.
            return server.engine.metric(name) == 0

        eventually(is_idle)


def settings_in_the_worker(server, prompt):
    """Of the last request with this prompt. A health check may have sent one since."""
    records = map(json.loads, server.trace.read_text().split("\n")[:-1])
    return [record["params"] for record in records if record["prompt"] == prompt][-1]


def test_settings_reach_the_worker(server):
    sampling = {
        "max_tokens": 2, "min_tokens": 1, "temperature": 0.5, "top_p": 0.25, "top_k": 3, "min_p": 0.125,
        "seed": 9, "presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.5,
    }  # fmt: skip
    prompt = [500, 501, len(server.way)]  # Two ways share a worker.
    generate(server, prompt=prompt, **sampling)
    assert settings_in_the_worker(server, prompt).items() >= sampling.items()


def test_priority_is_taken_under_the_default_policy(server):
    assert generate(server, prompt=[500], max_tokens=2, priority=-3).ids == [500, 500]


def test_logit_bias_arrives_or_is_refused(server):
    prompt = [500, len(server.way)]
    body = {"prompt": prompt, "max_tokens": 1, "logit_bias": {"7": 2}}
    response = server.http.post("/v1/generate", json=body)
    if server.way == "rust":
        assert "logit_bias" in refusal(response).message
    else:
        assert settings_in_the_worker(server, prompt)["logit_bias"] == {"7": 2}


def test_cached_tokens(server):
    def cached(**more):
        body = {"prompt": [len(server.way), *range(2001, 2300)], "max_tokens": 2} | more
        return generate(server, **body).usage["prompt_tokens_details"]["cached_tokens"]

    assert cached(n=3) == 0
    assert 256 <= cached() == cached(max_tokens=1) < 300
    assert cached(cache_salt="other") == 0


def test_the_cache_report_counts_whole_prompts_of_other_clients(server):
    """The engine object here sends nothing. All of the traffic is the gateway's."""
    prompt = [len(server.way), *range(3001, 3300)]

    async def run():
        kind = LinkEngine if server.way in ("in process", "link") else VllmHttpEngine
        async with opened(kind, server.url if kind is LinkEngine else server.engine.url) as engine:
            with server.http.stream("POST", "/v1/generate", json=ENDLESS | {"n": 7}):
                await report_when(engine, lambda report: report.requests == 7)
            before = await report_when(engine, lambda report: report.requests == 0)
            usages = [generate(server, prompt=prompt, max_tokens=2).usage for _ in range(2)]
            await report_when(engine, lambda report: report.cached_tokens > before.cached_tokens)
            after = await report_when(
                engine, lambda r: r.prompt_tokens >= before.prompt_tokens + 600
            )
        assert after.capacity == STANDIN_CACHE_TOKENS
        assert after.prompt_tokens - before.prompt_tokens <= 607  # The seven may be counted late.
        cached = usages[1]["prompt_tokens_details"]["cached_tokens"]
        assert after.cached_tokens - before.cached_tokens == cached >= 256

    asyncio.run(run())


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


def test_a_server_without_the_flag_is_told_which():
    with (
        vllm_serve(scale_out=False, rust=True) as engine,
        tokenwire("--upstream", engine.url) as gateway,
    ):
        assert gateway.exit_code(300) == 1
        assert "--enable-scale-out" in gateway.log
