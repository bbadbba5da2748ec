"""The fields that vLLM adds to OpenAI's, and those of both that change nothing here."""

import json
import re

import pytest
from openai.types import completion_create_params as completion_types
from openai.types.chat import completion_create_params as chat_types

from gateway.errors import BadRequestError
from harness.scripted import chain
from schemas.openai import ChatCompletion, ChatRequest, Completion, CompletionRequest
from tests.gateway.conversations.client import Client
from tests.support.chats import chat_input
from tests.support.memory_engine import breaks_after, chained
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import generate, read_events, refusal

BOS, EOS, END_OF_TURN = 0, 1, 3
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"model": "toy", "messages": [{"role": "user", "content": "Hello"}]}
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}


def post(gateway, path, **body):
    start = HELLO if path == CHAT else {"prompt": "up"}
    return gateway.http.post(path, json=start | {"max_tokens": 8} | body)


def test_every_field_of_the_sdk_is_known():
    for types, schema in ((chat_types, ChatRequest), (completion_types, CompletionRequest)):
        assert not types.CompletionCreateParamsBase.__annotations__.keys() - schema.model_fields


def test_hints_and_neutral_values_change_nothing(gateway):
    fields = {
        "prompt_cache_options": {"mode": "explicit"}, "verbosity": "low", "echo": False,
        "bad_words": [], "length_penalty": 1.0, "vllm_xargs": {}, "thinking_token_budget": -1,
        "session_id": "a", "functions": [], "function_call": "none", "audio": None,
    }  # fmt: skip
    assert post(gateway, CHAT, **fields).json()["choices"] == post(gateway, CHAT).json()["choices"]


@pytest.mark.parametrize(
    "field",
    [{"echo": True}, {"bad_words": ["a"]}, {"length_penalty": 2}, {"thinking_token_budget": 0},
     {"web_search_options": {}}, {"chat_template": "a"}, {"vllm_xargs": {"a": 1}}],
    ids=str,
)  # fmt: skip
def test_what_cannot_be_honoured_says_so(gateway, field):
    error = refusal(post(gateway, CHAT, **field))
    assert [error.param] == list(field) and "cannot honour" in error.message


def test_the_description_says_which_fields_are_refused():
    fields = ChatRequest.model_json_schema()["properties"]
    assert fields["echo"]["description"].endswith("Leave it out, or send false.")
    assert fields["bad_words"]["description"].endswith("Leave it out, or send [].")
    assert fields["audio"]["description"].endswith("Leave it out.")


def test_reasoning_can_be_left_out(sdk, engine, ids):
    engine.script = [*ids("<think>secret</think>up"), END_OF_TURN]
    ask = HELLO | {"extra_body": {"include_reasoning": False}}
    reply = sdk.chat.completions.create(**ask)
    assert reply.choices[0].message.content == "up" and "secret" not in reply.to_json()
    deltas = [chunk.choices[0].delta for chunk in sdk.chat.completions.create(**ask, stream=True)]
    assert "".join(delta.content or "" for delta in deltas) == "up"
    assert not any(delta.model_extra for delta in deltas)


def test_a_long_hidden_thought_is_no_silence(toy, ids):
    with MemoryGateway(toy) as gateway:
        thought = ids("<think>") + ids(" up") * 200
        gateway.engines[0].script = [[i] for i in (*thought, *ids("</think>up"), END_OF_TURN)]
        running = {"include_usage": True, "continuous_usage_stats": True}
        options = {"include_reasoning": False, "stream": True, "stream_options": running}
        events = list(read_events(post(gateway, CHAT, max_tokens=300, **options)))
    counts = [event["data"]["usage"]["completion_tokens"] for event in events[:4]]
    assert counts == [0, 64, 128, 192]


def test_the_stop_can_stay_in_the_text(gateway, engine, ids):
    engine.script = [*ids("red green blue"), EOS]
    keep = {"include_stop_str_in_output": True}
    assert generate(gateway, prompt="a", stop="gre", **keep).text == "red gre"
    assert generate(gateway, prompt="a", stop_token_ids=ids(" green"), **keep).text == "red green"
    assert generate(gateway, prompt="a", **keep).text == "red green blue"
    assert post(gateway, COMPLETIONS, stop="gre", **keep).json()["choices"][0]["text"] == "red gre"
    for stop in ({"stop": " green"}, {"stop_token_ids": ids(" green")}):
        (choice,) = post(gateway, CHAT, **stop, **keep).json()["choices"]
        assert choice["message"]["content"] == "red green"


def test_a_prompt_is_cut_from_either_side(gateway, engine, ids):
    def prompt_of(prompt, length, **more):
        generate(gateway, prompt=prompt, max_tokens=1, truncate_prompt_tokens=length, **more)
        return engine.last.prompt

    assert prompt_of([5, 6, 7], 2) == [6, 7]
    assert prompt_of([5, 6, 7], 2, truncation_side="right") == [5, 6]
    assert prompt_of([5, 6, 7], 3) == [5, 6, 7]
    assert prompt_of("red green blue", 2) == [BOS, *ids(" blue")]
    assert prompt_of("red green blue", 2, truncation_side="right") == [BOS, *ids("red")]
    assert prompt_of("red green blue", 1, add_special_tokens=False) == ids(" blue")
    assert prompt_of(" up" * 30_000, -1) == [BOS, *ids(" up") * 4094]
    assert refusal(post(gateway, CHAT, truncate_prompt_tokens=0)).param == "truncate_prompt_tokens"

    engine.script = [EOS]
    reply = post(gateway, COMPLETIONS, prompt="red green", truncate_prompt_tokens=2, echo=True)
    assert reply.json()["choices"][0]["text"] == " green"


def test_a_chat_is_cut_but_a_conversation_is_not(gateway, engine):
    post(gateway, CHAT)
    whole = engine.last.prompt
    assert post(gateway, CHAT, truncate_prompt_tokens=4).json()["usage"]["prompt_tokens"] == 4
    assert engine.last.prompt == whole[-4:]
    long = [{"role": "user", "content": " up" * 30_000}]
    assert post(gateway, CHAT, messages=long, truncate_prompt_tokens=-1).status_code == 200

    client = Client(gateway)
    assert refusal(client.post("Hello", truncate_prompt_tokens=4)).param == "truncate_prompt_tokens"
    assert client.say("Hello", max_tokens=1, truncate_prompt_tokens=len(whole)) == "started"


def test_prompt_logprobs(gateway, ids):
    def row(token_id, text):
        return {
            str(token_id): {"logprob": -2, "rank": None, "decoded_token": text},
            "4": {"logprob": -1, "rank": 1, "decoded_token": "!"},
        }

    reply = post(gateway, COMPLETIONS, prompt=["up", "down"], prompt_logprobs=1).json()
    assert [choice.logprobs for choice in Completion(**reply).choices] == [None, None]
    rows = [[None, row(*ids(text), text)] for text in ("up", "down")]
    assert [choice["prompt_logprobs"] for choice in reply["choices"]] == rows

    messages = [{"role": "user", "content": " up" * 2000}]
    for n in (1, 2):
        reply = ChatCompletion(
            **post(gateway, CHAT, messages=messages, prompt_logprobs=0, n=n).json()
        )
        assert len(reply.prompt_logprobs) == reply.usage.prompt_tokens
        assert list(reply.prompt_logprobs[100]) == [str(*ids(" up"))]
    assert refusal(post(gateway, CHAT, prompt_logprobs=1, stream=True)).param == "prompt_logprobs"


@pytest.mark.parametrize(
    ("given", "grammar"),
    [
        ({"json": {"type": "array"}}, {"json": '{"type":"array"}'}),
        ({"json": '{"type": "array"}', "disable_any_whitespace": False}, {"json": '{"type":"array"}'}),
        ({"json_object": True}, {"json_object": True}),
        ({"regex": "a+"}, {"regex": "a+"}),
        ({"grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        ({"structural_tag": json.dumps(TAG)}, {"structural_tag": json.dumps(TAG)}),
    ],
)  # fmt: skip
def test_structured_outputs_reach_the_engine(gateway, engine, given, grammar):
    generate(gateway, prompt="a", max_tokens=1, structured_outputs=given)
    assert engine.last.sampling.structured_outputs == grammar


def test_a_choice_and_a_tag_as_response_format(gateway, engine):
    choices = ["a|b", "(c.)\n", "\\d"]
    post(gateway, COMPLETIONS, structured_outputs={"choice": choices})
    matches = re.compile(engine.last.sampling.structured_outputs["regex"]).fullmatch
    assert all(map(matches, choices)) and not any(map(matches, ["a", "cx\n", "1"]))
    post(gateway, COMPLETIONS, response_format=TAG)
    assert json.loads(engine.last.sampling.structured_outputs["structural_tag"]) == TAG


@pytest.mark.parametrize(
    "body",
    [
        {"structured_outputs": {}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"json": "{"}},
        {"structured_outputs": {"structural_tag": "[]"}},
        {"structured_outputs": {"json_object": True, "whitespace_pattern": " "}},
        {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
        {"response_format": {"type": "structural_tag"}},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [5] * 1025},
        {"allowed_token_ids": [10**6]},
        {"allowed_token_ids": [EOS], "min_tokens": 1},
    ],
    ids=lambda body: str(body)[:50],
)
def test_bad_constraints(gateway, engine, body):
    assert refusal(post(gateway, COMPLETIONS, **body)).param.startswith(next(iter(body)))
    assert not engine.requests


@pytest.mark.parametrize("given", [{"grammar": "é" * 600_000}, {"choice": ["." * 600_000]}])
def test_a_grammar_has_a_limit_in_bytes(given):
    with pytest.raises(BadRequestError, match="over 1048576 bytes"):
        chat_input(**HELLO, structured_outputs=given)


def test_the_fields_outlast_a_move(gateway):
    requests, scripts = [], [breaks_after(3), chained]
    gateway.pool.ready = gateway.new_engines(2)
    for engine in gateway.engines:
        engine.script = lambda request: requests.append(request) or scripts.pop(0)(request)
    fields = {"truncate_prompt_tokens": 2, "allowed_token_ids": [7, 8], "prompt_logprobs": 0}
    reply = post(gateway, COMPLETIONS, prompt=[5, 6, 7], return_token_ids=True, **fields)
    (choice,) = reply.json()["choices"]
    assert choice["token_ids"] == chain([6, 7], 8)
    assert [list(row or ()) for row in choice["prompt_logprobs"]] == [[], ["7"]]
    assert [request.sampling.allowed_token_ids for request in requests] == [[7, 8]] * 2
