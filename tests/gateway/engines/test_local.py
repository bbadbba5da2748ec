import json
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.servers import MODEL, eventually, tokenwire
from tests.support.contract import EngineContract
from tests.support.sse import generate, refusal


class TestLocal(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, local):
        return local

    def check_engine_is_idle(self, server):
        process = psutil.Process(server.process.pid)
        eventually(lambda: process.cpu_percent(0.3) < 20)


class TestLocalOverTheLink(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, local):
        with tokenwire("--upstream", local.url) as gateway:
            gateway.engine = local
            yield gateway.ready()

    def check_engine_is_idle(self, server):
        eventually(lambda: server.engine.metric("tokenwire_engine_streams") == 0)


@pytest.fixture(scope="module")
def network():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_greedy_ids_equal_generate(local, network, load, penalty):
    prompt = load(MODEL).encode("Once upon a time, " * 70)  # More than one chunk of prefill.
    expected = network.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=12, repetition_penalty=penalty
    )
    reply = generate(local, prompt=prompt, temperature=0, max_tokens=12, repetition_penalty=penalty)
    assert reply.ids == expected[0, len(prompt) :].tolist()


def test_prompt_scores_equal_a_forward_pass(local, network):
    prompt = list(range(1000, 1300))
    with torch.no_grad():
        rows = network(torch.tensor([prompt])).logits[0].log_softmax(-1)
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
    logprobs = local.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]
    expected = [rows[i, token_id].item() for i, token_id in enumerate(prompt[1:])]
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)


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


def test_tools_that_cannot_be_parsed_are_refused(local):
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = {"messages": [{"role": "user", "content": "hi"}], "tools": tools}
    assert refusal(local.http.post("/v1/chat/completions", json=body)).param == "tools"
