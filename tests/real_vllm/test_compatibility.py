"""The same requests to tokenwire and to `vllm serve`. docs/openai.md lists what is left out here."""

import json

import pytest

from harness.servers import MODEL
from schemas.openai import ChatRequest, CompletionRequest
from tests.support.sse import read_events

pytestmark = pytest.mark.vllm

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
TEXT = {"prompt": "red green blue yellow", "max_tokens": 6}
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
BODIES = [
    {"prompt": "red green"},
    TEXT | {"stop": ["blue"]},
    TEXT | {"stop": "green", "min_tokens": 3},
    TEXT | {"stop_token_ids": [4461]},
    TEXT | {"n": 2, "seed": 1},
    TEXT | {"prompt": ["one", "철수라는"], "max_tokens": 12},
    TEXT | {"prompt": [500, 2, 501]},
    TEXT | {"prompt": [[500, 2]], "ignore_eos": True, "skip_special_tokens": False},
    TEXT | {"logprobs": 2},
    TEXT | {"logprobs": 1, "return_tokens_as_token_ids": True},
    TEXT | {"echo": True},
    TEXT | {"echo": True, "logprobs": 1, "max_tokens": 1},
    TEXT | {"stop": ["blu"], "include_stop_str_in_output": True},
    TEXT | {"stop_token_ids": [4461], "include_stop_str_in_output": True},
    TEXT | {"prompt": [500, 2], "include_stop_str_in_output": True, "skip_special_tokens": False},
    TEXT | {"truncate_prompt_tokens": 2},
    TEXT | {"truncate_prompt_tokens": 2, "truncation_side": "right"},
    TEXT | {"truncate_prompt_tokens": 2, "echo": True},
    TEXT | {"prompt": [500] * 8200, "truncate_prompt_tokens": -1},
    TEXT | {"prompt_logprobs": 0},
    TEXT | {"prompt_logprobs": 2, "echo": True, "logprobs": 2},
    TEXT | {"structured_outputs": {"regex": "[a-z ]+"}, "length_penalty": 1, "bad_words": []},
    CHAT,
    CHAT | {"truncate_prompt_tokens": 5, "echo": False, "include_reasoning": False},
    CHAT | {"prompt_logprobs": 1},
    CHAT | {"stop": "helpful", "include_stop_str_in_output": True},
    CHAT | {"max_tokens": 100},
    CHAT | {"n": 2, "stop": "helpful"},
    CHAT | {"logprobs": True, "top_logprobs": 2},
    CHAT | {"messages": [{"role": "system", "content": "Hi"}, {"role": "user", "content": PARTS}]},
    CHAT
    | {"messages": [{"role": "assistant", "content": "Go"}]}
    | {"continue_final_message": True, "add_generation_prompt": False},
]


def summary(server, body, stream):
    """What a client can make of the reply, whichever way it was cut into chunks."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body = body | {"model": MODEL, "return_token_ids": not body.get("echo"), "stream": stream}
    if stream:
        body["stream_options"] = {"include_usage": True}
    with server.http.stream("POST", path, json=body) as response:
        assert response.status_code == 200, response.read()
        chunks = (
            [e["data"] for e in read_events(response) if "data" in e][:-1]
            if stream
            else [json.loads(response.read())]
        )
    result = {}

    def add(key, value):
        if value:
            result[key] = result[key] + value if key in result else value

    for chunk in chunks:
        add("prompt", chunk.get("prompt_token_ids"))
        add("scores", chunk.get("prompt_logprobs"))
        for choice in chunk["choices"]:
            if "prompt_logprobs" in body:  # vLLM also sends them unasked, with an echo.
                add((choice["index"], "scores"), choice.get("prompt_logprobs"))
            index, logprobs = choice["index"], choice.get("logprobs") or {}
            message = choice.get("delta") or choice.get("message") or {}
            for key in ("text", "token_ids", "prompt_token_ids", "finish_reason", "stop_reason"):
                if body["return_token_ids"] or "token_ids" not in key:
                    add((index, key), choice.get(key))
            for key in ("role", "content"):
                add((index, key), message.get(key))
            for key in ("tokens", "token_logprobs", "top_logprobs", "content"):
                add((index, "logprobs", key), logprobs.get(key))
    return result, [chunks[-1]["usage"][key] for key in ("prompt_tokens", "completion_tokens")]


@pytest.mark.parametrize("stream", [False, True])
def test_replies_equal_those_of_vllm_serve(server, stream):
    if server.way != "python":
        pytest.skip("The Python front end is the reference.")
    differing = {
        json.dumps(body): pair
        for body in BODIES
        if not (stream and "prompt_logprobs" in body)
        and len(pair := (summary(server, body, stream), summary(server.engine, body, stream)))
        and pair[0] != pair[1]
    }
    assert not differing, "\n".join(f"{k}\n {a}\n {b}" for k, (a, b) in differing.items())


def test_every_field_of_vllm_serve_is_known(server):
    if server.way != "python":
        pytest.skip("The Python front end is the reference.")
    theirs = server.engine.http.get("/openapi.json").json()["components"]["schemas"]
    pairs = {"ChatCompletionRequest": ChatRequest, "CompletionRequest": CompletionRequest}
    for name, ours in pairs.items():
        assert not theirs[name]["properties"].keys() - ours.model_fields.keys()
