import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pydantic
import pytest

from harness.servers import MODEL, PATIENT, QUIET, ROOT, eventually, tokenwire
from tests.support.contract import EngineContract
from tests.support.sse import generate, refusal
from tests.support.tagged_chats import check_structural_tags


class TestLocal(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, local):
        return local

    def check_engine_is_idle(self, server):
        process = psutil.Process(server.process.pid)
        eventually(lambda: process.cpu_percent(0.5) < 5)


@pytest.mark.slow
class TestLocalOverTheLink(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, local):
        with tokenwire("--upstream", local.url, *PATIENT) as gateway:
            gateway.engine = local
            yield gateway.ready()

    def check_engine_is_idle(self, server):
        eventually(lambda: server.engine.metric("tokenwire_engine_streams") == 0)


def test_allowed_ids_ranks_and_no_cache(local):
    body = {"prompt": "One, two", "max_tokens": 2, "allowed_token_ids": [500], "prompt_logprobs": 2}
    reply = local.http.post("/v1/completions", json=body | {"return_token_ids": True}).json()
    (choice,) = reply["choices"]
    assert choice["token_ids"] == [500, 500]
    for row in choice["prompt_logprobs"][1:]:
        ranks = [entry["rank"] for entry in sorted(row.values(), key=lambda e: -e["logprob"])]
        assert ranks[:2] == [1, 2] and ranks == sorted(set(ranks))
    assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


@pytest.fixture(scope="module")
def reference():
    command = [sys.executable, "-m", "tests.gateway.engines.reference"]
    env = os.environ | QUIET
    cases = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))
    # More than one chunk of prefill.
    assert min(len(cases[name]["prompt"]) for name in ("long", "scored")) > 256
    return cases


@pytest.mark.slow
@pytest.mark.parametrize("name", ["long", "penalized"])
def test_greedy_ids_equal_generate(local, reference, name):
    case = reference[name]
    body = {"temperature": 0, "max_tokens": 12, "repetition_penalty": case["penalty"]}
    assert generate(local, prompt=case["prompt"], **body).ids == case["ids"]


@pytest.mark.slow
def test_prompt_scores_equal_a_forward_pass(local, reference):
    case = reference["scored"]
    body = {"prompt": case["prompt"], "echo": True, "logprobs": 0, "max_tokens": 0}
    logprobs = local.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"][1:] == pytest.approx(case["scores"], abs=1e-3)


def test_a_seed_gives_the_same_ids_alone_and_in_company(local):
    body = {"prompt": "A story:", "max_tokens": 8, "top_k": 50, "top_p": 0.95, "min_p": 0.01}
    alone = [generate(local, **body, seed=seed).ids for seed in (7, 8)]
    with ThreadPoolExecutor() as pool:
        pool.submit(generate, local, **body)
        both = generate(local, **body, seed=7, n=2)
    assert [both.choice(0).ids, both.choice(1).ids] == alone
    assert alone[0] != alone[1]


def test_bias_penalties_and_min_tokens_reach_the_sampler(local):
    body = {"prompt": "Hi", "temperature": 0, "max_tokens": 4}
    assert generate(local, **body, logit_bias={"500": 100}).ids == [500] * 4
    to_eos = generate(local, **body, logit_bias={"2": 100}, min_tokens=2)
    assert to_eos.ids[2:] == [2] and to_eos.ending == ("stop", None)
    loop = body | {"prompt": "Say: cat" + " cat" * 4, "max_tokens": 12, "ignore_eos": True}
    repeats, varied = (generate(local, **loop, frequency_penalty=p).ids for p in (-2, 2))
    assert len(set(repeats)) < len(set(varied))


def test_priority_is_refused_not_dropped(local):
    assert (
        "priority"
        in refusal(local.http.post("/v1/generate", json={"prompt": "a", "priority": 1})).message
    )


class Answer(pydantic.BaseModel):
    is_blue: bool


class Weather(pydantic.BaseModel):
    answer: Answer


@pytest.mark.slow
def test_structural_tags(local):
    check_structural_tags(local)


@pytest.mark.parametrize("given", [{"regex": "a/[0-9]"}, {"grammar": 'root ::= "a/" [0-9]'}])
def test_a_regex_or_a_grammar_is_enforced(local, given):
    reply = generate(local, prompt="Hi", max_tokens=8, structured_outputs=given)
    assert (reply.text[:2], len(reply.text), reply.ending) == ("a/", 3, ("stop", None))


def test_grammars_are_enforced(local):
    sdk = openai.OpenAI(base_url=f"{local.url}/v1", api_key="none")
    ask = {"model": MODEL, "messages": [{"role": "user", "content": "Is the sky blue?"}]}
    ask |= {"temperature": 0, "max_tokens": 60}
    parsed = sdk.chat.completions.parse(**ask, response_format=Weather).choices[0].message.parsed
    assert isinstance(parsed, Weather)

    tools = [openai.pydantic_function_tool(Weather)]
    for choice in ("required", {"type": "function", "function": {"name": "Weather"}}):
        reply = sdk.chat.completions.create(
            **ask, tools=tools, tool_choice=choice, parallel_tool_calls=False
        ).choices[0]
        (call,) = reply.message.tool_calls
        assert (reply.finish_reason, call.function.name) == ("tool_calls", "Weather")
        Weather(**json.loads(call.function.arguments))

    anything = sdk.chat.completions.create(**ask, response_format={"type": "json_object"})
    assert anything.choices[0].message.content.startswith("{")
