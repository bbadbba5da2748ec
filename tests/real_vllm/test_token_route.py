"""The same bodies to `/inference/v1/generate` on tokenwire and on `vllm serve`."""

import json

import pytest

from harness.servers import MODEL, PATIENT, standin, tokenwire, vllm_serve
from schemas.vllm_tokens import SamplingParams, TokensRequest
from tests.support.sse import read_events

pytestmark = pytest.mark.vllm

PATH = "/inference/v1/generate"
PROMPT = [1210, 2654, 4461, 5724]  # "red green blue yellow", which the stand-in repeats.
SKYRL = {
    "min_tokens": 1, "skip_special_tokens": True, "include_stop_str_in_output": True,
    "temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "logprobs": 0, "stop": None,
}  # fmt: skip
PRIME_RL = {
    "stop_token_ids": [4461], "logprobs": 1, "skip_special_tokens": False,
    "routed_experts_prompt_start": 2, "return_token_ids": True,
}  # fmt: skip
USAGE = {"include_usage": True}


def body_of(params, **more):
    return {"token_ids": PROMPT, "sampling_params": {"max_tokens": 6} | params, **more}


BODIES = [
    body_of({}),
    body_of({"max_tokens": None}, token_ids=[500, 2, 501]),
    body_of({"ignore_eos": True, "detokenize": False}, token_ids=[500, 2], return_token_ids=True),
    body_of(SKYRL, model=MODEL),
    body_of(SKYRL | {"stop": ["blu"]}),
    body_of(PRIME_RL, cache_salt="7", priority=0),
    body_of({"n": 2, "seed": 1, "logprobs": 3}, stream_options=USAGE),
    body_of({"logprobs": True, "stop": "green", "min_tokens": 3}, output_mode="text"),
    body_of({"stop": "blue"}, output_mode="text", stream_options=USAGE),
    body_of({"structured_outputs": {"regex": "[a-z ]+"}, "bad_words": [], "extra_args": None}),
    body_of({"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}),
    body_of({"prompt_logprobs": 0, "detokenize": False}),
]


def without(value, *names):
    if isinstance(value, dict):
        return {key: without(item, *names) for key, item in value.items() if key not in names}
    return [without(item, *names) for item in value] if isinstance(value, list) else value


def joined(first, second):
    """Two chunks' values as one, as vLLM merges steps when it is behind."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: joined(first.get(key), second.get(key)) for key in first | second}
    if isinstance(first, list) and isinstance(second, list):
        return first + second
    return first if second is None else second


def reply_of(server, body):
    with server.http.stream("POST", PATH, json=body | {"request_id": "a"}) as response:
        assert response.status_code == 200, response.read()
        if not body["stream"]:
            reply = json.loads(response.read())
        else:
            *chunks, done = [event["data"] for event in read_events(response) if "data" in event]
            assert done == "[DONE]"
            reply, texts = {}, {}
            for chunk in chunks:
                for choice in chunk.pop("choices"):
                    index = choice["index"]
                    texts[index] = texts.get(index, "") + choice.get("text", "")
                    chunk[index] = choice | {"text": texts[index]}
                reply = joined(reply, chunk)
    if usage := reply["usage"]:  # Whoever is asked second finds the prompt cached.
        reply["usage"] = [usage[f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
    # `token` beside `token_id` is the one field that tokenwire adds.
    return without(reply, "created", *["token"] * ("output_mode" not in body))


@pytest.fixture
def reference(server):
    if server.way != "python":
        pytest.skip("The Python front end is the reference.")
    return server.engine


@pytest.mark.parametrize("stream", [False, True])
def test_replies_equal_those_of_vllm_serve(server, reference, stream):
    for body in BODIES:
        if not (stream and "prompt_logprobs" in body["sampling_params"]):
            body = body | {"stream": stream}
            assert reply_of(server, body) == reply_of(reference, body), body


@pytest.mark.xdist_group("test_arguments")  # That worker has imported vLLM.
def test_every_field_of_vllm_is_known(vllm_here):
    import vllm
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest

    assert not GenerateRequest.model_fields.keys() - TokensRequest.model_fields.keys()
    public = {name for name in vllm.SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert not public - SamplingParams.model_fields.keys()


def test_a_refusal_has_vllms_status_and_code(server, reference):
    bodies = [
        body_of({}, token_ids=[]),
        body_of({}, token_ids=[10**6]),
        body_of({}, model="other"),
        body_of({"temperature": -1}),
        body_of({"logprobs": 21}),
        body_of({"routed_experts_prompt_start": 5}),
        body_of({"stop": "a", "detokenize": False}),
    ]
    for body in bodies:
        ours, theirs = (each.http.post(PATH, json=body) for each in (server, reference))
        assert ours.status_code == theirs.status_code == ours.json()["error"]["code"], body
        assert ours.json()["error"].keys() == theirs.json()["error"].keys()


def test_a_rollout_is_the_same_on_every_kind_of_engine(server):
    (choice,) = reply_of(server, body_of(PRIME_RL, stream=False))["choices"]
    assert (choice["token_ids"], choice["stop_reason"]) == (PROMPT[:3], 4461)
    assert [entry["token_id"] for entry in choice["logprobs"]["content"]] == PROMPT[:3]
    assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 3}]


def test_sampling_masks_equal_those_of_vllm_serve():
    """Only the real runner makes them, and only for a server that takes no greedy request."""
    options = ("--max-model-len", "64", "--max-num-batched-tokens", "32", "--max-num-seqs", "2")
    options += ("--return-sampling-mask", "--logprobs-mode", "processed_logprobs")
    with (
        vllm_serve(*options, env=standin("real")) as engine,
        tokenwire("--upstream", engine.ready().url, *PATIENT) as gateway,
    ):
        gateway.ready().http.timeout = engine.http.timeout = 300
        for stream in (False, True):
            body = body_of({"max_tokens": 2, "top_k": 4, "seed": 1}, stream=stream)
            ours = reply_of(gateway, body)
            assert ours == reply_of(engine, body)
        assert [len(mask) for mask in ours[0]["sampling_mask"]] == [4, 4]
