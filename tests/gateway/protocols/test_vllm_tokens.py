"""`/inference/v1/generate`. tests/real_vllm compares its replies with vLLM's own."""

import json
from unittest import mock

import pytest

from gateway.json_limits import MAX_VALUES
from gateway.protocols.vllm_tokens import TokensEncoder
from harness.scripted import chain
from schemas.vllm_tokens import TokensReply
from tests.support.memory_engine import BREAK, breaks_after
from tests.support.sse import read_events

PATH = "/inference/v1/generate"
PROMPT = [10, 11, 12]


def body_of(params=None, **more):
    return {"token_ids": PROMPT, "sampling_params": {"max_tokens": 6} | (params or {})} | more


def collect(gateway, params=None, headers=None, **more):
    response = gateway.http.post(PATH, json=body_of(params, **more), headers=headers)
    assert response.status_code == 200, response.text
    TokensReply(**response.json())
    return response.json()


def stream(gateway, params=None, **more):
    response = gateway.http.post(PATH, json=body_of(params, stream=True, **more))
    *chunks, done = [event["data"] for event in read_events(response)]
    assert done == "[DONE]"
    return chunks


def test_a_rollout_as_skyrl_asks_for_it(gateway, engine):
    params = {
        "min_tokens": 1, "skip_special_tokens": True, "include_stop_str_in_output": True,
        "temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "logprobs": 0, "stop": None,
        "repetition_penalty": 1.0, "additional_kwargs": None,
    }  # fmt: skip
    (choice,) = collect(gateway, params, model="toy")["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (chain(PROMPT, 6), "length")
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == [-0.5] * 6
    assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 6}]
    assert (engine.last.prompt, engine.last.sampling.min_tokens) == (PROMPT, 1)


def test_a_rollout_as_prime_rl_asks_for_it(gateway, engine):
    engine.script = [20, 21, 3, 22]
    params = {"stop_token_ids": [3], "logprobs": 1, "routed_experts_prompt_start": 2}
    (choice,) = collect(gateway, params, cache_salt="7", priority=2)["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", 3)
    names = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert names == ["token_id:20", "token_id:21", "token_id:3"]
    assert (engine.last.cache_salt, engine.last.priority) == ("7", 2)


@pytest.mark.parametrize("n", [1, 2])
def test_a_prompt_is_scored_with_its_own_id_first(gateway, n):
    rows = collect(gateway, {"max_tokens": 1, "prompt_logprobs": 1, "n": n})["prompt_logprobs"]
    assert [row and list(row) for row in rows] == [None, ["11", "4"], ["12", "4"]]
    assert rows[1]["11"]["logprob"] == -2.0


def test_the_models_sampling_defaults_do_not_apply(gateway, engine):
    engine.script = [1]
    collect(gateway, {"max_tokens": None})
    assert (engine.last.sampling.top_p, engine.last.sampling.max_tokens) == (1.0, 4096 - 3)


def test_a_long_prompt_is_not_held_to_the_limit_on_other_values(new_gateway, toy):
    gateway = new_gateway()
    gateway.add_model("long", toy, context_length=2 * MAX_VALUES)
    reply = collect(gateway, {"max_tokens": 1}, model="long", token_ids=[10] * (MAX_VALUES + 1))
    assert reply["usage"]["prompt_tokens"] == MAX_VALUES + 1


def test_a_stream_goes_on_when_its_engine_breaks(new_gateway):
    gateway = new_gateway(2)
    for engine in gateway.engines:
        engine.script = breaks_after(4)
    chunks = stream(gateway, return_token_ids=True, stream_options={"include_usage": True})
    assert [i for chunk in chunks[:-1] for i in chunk["choices"][0]["token_ids"]] == chain(
        PROMPT, 6
    )
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [PROMPT] + [None] * 6
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 6)
    assert all(engine.requests for engine in gateway.engines)


@pytest.mark.parametrize("mode", ["tokens", "text"])
def test_the_fast_path_writes_the_same_chunks(gateway, mode):
    fields = {"output_mode": mode, "request_id": "100%s \x00"}
    with mock.patch.object(TokensEncoder, "event", autospec=True, side_effect=TokensEncoder.event):
        fast = stream(gateway, {"max_tokens": 50}, **fields)
        assert TokensEncoder.event.call_count < 10
    assert fast == stream(gateway, {"max_tokens": 50, "stop": "~never there"}, **fields)


def test_an_error_in_a_stream_has_its_status_as_its_code(gateway, engine):
    engine.script = [20, 1.0, BREAK]
    reply = gateway.start(PATH, body_of(stream=True))
    gateway.pass_time(1)
    *_, error, done = [event["data"] for event in read_events(reply.finish())]
    assert (error["error"]["code"], done) == (502, "[DONE]")


def test_headers_name_the_request_and_its_run(gateway):
    headers = {"x-request-id": "mine", "x-session-id": "rollout-3"}
    (model,) = gateway.parts.models
    with mock.patch.object(model.planner, "plan", wraps=model.planner.plan) as plan:
        reply = collect(gateway, headers=headers, request_id="other")
        gateway.http.post("/v1/responses", json={"input": "Hi", "max_tokens": 1}, headers=headers)
    assert reply["request_id"] == "generate-tokens-mine"
    assert [call.args[0].hint.split()[-1] for call in plan.call_args_list] == ["rollout-3"] * 2


def test_unknown_fields_are_ignored_and_named(gateway):
    response = gateway.http.post(PATH, json=body_of({"return_token_ids": True}, group=1))
    assert response.status_code == 200
    assert response.headers["x-ignored-fields"] == "group, sampling_params.return_token_ids"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"token_ids": PROMPT}, "sampling_params"),
        (body_of(token_ids=[]), "token_ids"),
        (body_of(token_ids=[-1]), "token_ids"),
        (body_of(token_ids=[10**6]), "token_ids"),
        (body_of(token_ids=[10] * 4096), "token_ids"),
        (body_of(content_parts=[{"type": "image_url"}]), "content_parts"),
        (body_of(features={"mm_hashes": {}}), "features"),
        (body_of(kv_transfer_params={"do_remote_decode": True}), "kv_transfer_params"),
        (body_of(output_mode="derender"), "output_mode"),
        (body_of({"bad_words": ["a"]}), "bad_words"),
        (body_of({"logprobs": -1}), "logprobs"),
        (body_of({"prompt_logprob_start": 1}), "prompt_logprob_start"),
        (body_of({"prompt_logprobs": 1}, stream=True), "prompt_logprobs"),
        (body_of({"stop": "a", "detokenize": False}), "detokenize"),
        (body_of({"routed_experts_prompt_start": 4}), "routed_experts_prompt_start"),
    ],
    ids=lambda value: value if isinstance(value, str) else json.dumps(value)[-30:],
)
def test_a_refusal_names_the_field(gateway, engine, body, named):
    response = gateway.http.post(PATH, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], engine.requests) == (400, 400, [])
    assert named in error["param"]
