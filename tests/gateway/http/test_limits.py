"""What one request may cost. `benchmarks.limits` measures the stalls and memory."""

import contextlib
import json
import socket

import psutil
import pytest
from pydantic import BaseModel

from gateway.json_limits import MAX_TOKEN_IDS, MAX_VALUES
from harness.scripted import HANG, ScriptedVllm, chain, paced
from harness.servers import eventually, tokenwire
from harness.tools import TOOLS
from schemas import link, native, openai, tokenizer
from schemas.base import Schema
from tests.support.sse import generate, read_events, refusal

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hello"}]
SPINNING = """\
{%- if 'spin' in messages[0].content %}
{%- for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}
{%- endif %}{{ messages[0].content[:20] }}"""


def key(name):
    return {"authorization": f"Bearer {name}"}


@pytest.fixture(scope="module")
def _wide(toy_folder, toy, tmp_path_factory):
    """A gateway with two keys and a long context, whose template never ends on the word spin."""
    template = tmp_path_factory.mktemp("template") / "spinning.jinja"
    template.write_text(SPINNING)
    options = ("--api-key", "a,b", "--chat-template", template)
    with ScriptedVllm(toy_folder, toy) as engine:
        engine.context = 1 << 20
        with tokenwire("--upstream", engine.url, *options) as server:
            server.engine = engine
            server.ready().http.headers.update(key("a"))
            yield server
            assert "Traceback" not in server.log


@pytest.fixture
def wide(_wide):
    _wide.engine.reset()
    yield _wide
    eventually(lambda: _wide.engine.running == 0)


def calls(count, arguments="{}"):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [*HI, {"role": "assistant", "tool_calls": [call] * count}]


def schema(definition):
    return {"type": "json_schema", "json_schema": {"schema": definition}}


TOO_MUCH = {
    "numbers": (CHAT, lambda: {"messages": HI, "modalities": [1] * 800_000}, "100000 JSON values"),
    "ids": ("/detokenize", lambda: {"tokens": [1] * (MAX_TOKEN_IDS + MAX_VALUES)}, "1100000 token ids"),
    "digits": ("/v1/generate", lambda: {"prompt": [10**4000] * 200}, "400 digits"),
    "biases": ("/v1/generate", lambda: {"prompt": "a", "logit_bias": {f"x{i}": "" for i in range(40_000)}}, "1024 entries"),
    "parts": (CHAT, lambda: {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 30_000}]}, "JSON values"),
    "calls": (CHAT, lambda: {"messages": calls(20_000)}, "JSON values"),
    "arguments": (CHAT, lambda: {"messages": calls(20, json.dumps({"a": [1] * 10_000}))}, "arguments of all tool calls"),
    "arguments to tokenize": ("/tokenize", lambda: {"messages": calls(1, json.dumps([1] * 200_000))}, "arguments of all"),
    "a schema's numbers": ("/v1/generate", lambda: {"prompt": [5], "response_format": schema({"enum": [0.5] * 200_000})}, "JSON values"),
    "a tool's fractions": (CHAT, lambda: {"messages": HI, "chat_template_kwargs": {"x": [1.5e-300] * 35_000}}, "JSON values"),
    "choices": (COMPLETIONS, lambda: {"prompt": ["a"] * 60, "n": 128}, "2048 choices"),
    "prompts times n": (COMPLETIONS, lambda: {"prompt": [[2] * 40_000] * 10, "n": 128}, "prompt tokens times n"),
    "schema times n": (COMPLETIONS, lambda: {"prompt": ["a"] * 2, "n": 128, "response_format": schema({"title": "x" * 10**6})}, "schema's bytes"),
    "scores times n": (COMPLETIONS, lambda: {"prompt": [5] * 40_000, "n": 128, "echo": True, "logprobs": 1}, "with echo"),
    "text": ("/tokenize", lambda: {"prompt": "철" * 3_000_000}, "8388608 bytes"),
    "text of a prompt": (COMPLETIONS, lambda: {"prompt": "철" * 3_000_000}, "maximum context length"),
}  # fmt: skip


@pytest.mark.parametrize("name", TOO_MUCH)
def test_too_much_is_refused_by_name(wide, name):
    path, body, words = TOO_MUCH[name]
    assert words in refusal(wide.http.post(path, json=body())).message
    assert not wide.engine.requests


def test_what_users_really_bring_is_taken(wide):
    """A full context of ids, and text that only looks like many values."""
    assert generate(wide, prompt=[5] * 10**6, max_tokens=1).usage["prompt_tokens"] == 10**6
    message = {"role": "user", "content": json.dumps([{"a": "\\"}] * 200_000)}
    assert wide.http.post(CHAT, json={"messages": [message], "max_tokens": 1}).status_code == 200


def test_a_schema_is_measured_as_its_client_wrote_it(wide):
    definition = {"title": "é" * 500_000, "enum": [0.5, 10**30]}
    generate(wide, prompt=[5], max_tokens=1, response_format=schema(definition))
    sent = wide.engine.last["sampling_params"]["structured_outputs"]["json"]
    assert json.loads(sent) == definition


def collections_in(schema):
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple"):
            yield schema
        schema = [value for name, value in schema.items() if name != "metadata"]
    for item in schema if isinstance(schema, list) else ():
        yield from collections_in(item)


def test_no_list_in_a_request_collects_more_than_one_error():
    modules = (link, native, openai, tokenizer)
    classes = [c for m in modules for c in vars(m).values() if isinstance(c, type(BaseModel))]
    lists = [
        found
        for request in classes
        if issubclass(request, Schema)
        for found in collections_in(request.__pydantic_core_schema__)
    ]
    assert len(lists) > 20 and not [found for found in lists if not found.get("fail_fast")]


def test_long_texts_and_ids_come_back_whole(wide, toy):
    text = 'Hello 철 "🫠"\u2028' * 60_000
    ids = toy.encode(text)
    reply = wide.http.post("/tokenize", json={"prompt": text, "return_token_strs": True})
    assert reply.headers["transfer-encoding"] == "chunked"
    assert reply.json()["tokens"] == ids and len(reply.json()["token_strs"]) == len(ids)
    reply = wide.http.post("/detokenize", json={"tokens": ids[:-1]})
    assert reply.json() == {"prompt": toy.decode(ids[:-1], skip_special_tokens=False)}
    assert "\u2028" not in reply.text


def joined_logprobs(choices):
    columns = [choice["logprobs"] for choice in choices]
    return {name: [item for column in columns for item in column[name]] for name in columns[0]}


def test_a_long_scored_echo_is_the_same_streamed_and_collected(wide, toy):
    prompt, output = toy.encode("Hello 철 " * 1500), chain([5], 300)
    wide.engine.script = paced([output[0], output[1:250], *output[250:]], 0.001)
    body = {"prompt": prompt, "n": 2, "echo": True, "logprobs": 20, "max_tokens": 300}
    whole = wide.http.post(COMPLETIONS, json=body).json()["choices"]
    with wide.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as response:
        chunks = [event["data"] for event in read_events(response) if "data" in event][:-1]
    for index, choice in enumerate(whole):
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == index]
        assert joined_logprobs(parts) == choice["logprobs"]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert {len(column) for column in choice["logprobs"].values()} == {len(prompt) + 300}
        assert choice["logprobs"]["text_offset"][len(prompt)] == len("Hello 철 ") * 1500


def test_a_long_echo_comes_back_whole(wide, toy):
    text = 'Hello 철 "🫠"' * 10_000
    wide.engine.script = toy.encode("Hello", add_special_tokens=False)
    reply = wide.http.post(COMPLETIONS, json={"prompt": text, "echo": True, "max_tokens": 1})
    assert reply.json()["choices"][0]["text"] == text + "Hello"


def test_a_collected_turn_of_many_calls_is_parsed_and_stored_whole(new_engine, new_gateway, ids):
    """It is read in slices, whose ends fall inside calls."""
    engine = new_engine()
    engine.context = 10**6
    gateway = new_gateway([engine])
    calls = (
        f'<tool_call>{{"name":"find","arguments":{{"days":{i}}}}}</tool_call>' for i in range(300)
    )
    output = ids("".join(calls) + "<|im_end|>")
    engine.script = [output[i : i + 7] for i in range(0, len(output), 7)]
    body = {"messages": HI, "tools": TOOLS}
    (choice,) = gateway.http.post(f"/conversations/many{CHAT}", json=body).json()["choices"]
    arguments = [
        json.loads(call["function"]["arguments"]) for call in choice["message"]["tool_calls"]
    ]
    assert (arguments, choice["finish_reason"]) == ([{"days": i} for i in range(300)], "tool_calls")
    (branch,) = gateway.http.get("/conversations/many").json()["branches"]
    (turn,) = branch["turns"]
    assert (branch["token_ids"][turn["start"] :], turn["finish_reason"]) == (output, "tool_calls")
    assert branch["logprobs"][turn["start"] :] == [-0.5] * len(output)


def test_no_token_is_written_into_the_middle_of_a_large_event(wide, toy):
    """One choice is on the fast path while the other's event is sent in pieces."""
    large = chain([5], 300_000)
    scripts = iter([paced([7] * 300, 0.002), [7, 0.1, large, 7]])
    wide.engine.script = lambda body: [*next(scripts), 1]
    reply = generate(wide, prompt=[5], n=2)
    outputs = sorted((reply.choice(index).ids for index in range(2)), key=len)
    assert outputs == [[7] * 300 + [1], [7, *large, 7, 1]]


def test_many_choices_all_start_and_all_stop(wide):
    wide.engine.script = [7, HANG]
    body = {"prompt": ["a", "b"], "n": 128, "stream": True}
    with wide.http.stream("POST", COMPLETIONS, json=body):
        eventually(lambda: wide.engine.running == 256)
    eventually(lambda: wide.engine.running == 0)


def test_a_long_resumption_under_long_stops(wide, ids):
    (a,), (b,) = ids("a"), ids("b")
    stops = [f"{'a' * 1000}{i}" for i in range(255)] + ["a" * 1023 + "b"]
    wide.engine.script = [b, b]
    reply = generate(wide, prompt=[5], resume_from=[a] * 40_000, stop=stops)
    assert (reply.ids, reply.text, reply.ending) == ([b], "", ("stop", stops[-1]))


@contextlib.contextmanager
def unanswered(server, path, body, name="a"):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nauthorization: Bearer {name}\r\ncontent-length: {len(data)}"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"{head}\r\n\r\n".encode() + data)
        yield client


@pytest.mark.parametrize("path", [CHAT, f"/conversations/spin{CHAT}", "/tokenize"])
def test_endless_work_holds_up_no_other_and_stops_when_its_client_leaves(wide, stack, path):
    process = psutil.Process(wide.process.pid)
    before = process.cpu_times().user
    for size in (6000, 6000, 50_000, 50_000, 50_000):
        spin = {"messages": [{"role": "user", "content": "spin" + " " * size}]}
        stack.enter_context(unanswered(wide, path, spin))
    eventually(lambda: process.cpu_times().user > before + 0.2)
    for size in (6000, 50_000):
        body = {"messages": [{"role": "user", "content": "x" * size}], "max_tokens": 1}
        assert wide.http.post(CHAT, json=body, timeout=30).status_code == 200
    stack.close()
    eventually(lambda: process.cpu_percent(0.3) < 8)


def test_each_key_has_its_own_prefix_cache(wide, gateway, engine):
    def salt(name, path="/v1/generate", **body):
        body = {"prompt": "a", "max_tokens": 1} | body
        assert wide.http.post(path, json=body, headers=key(name)).status_code == 200
        return wide.engine.last["cache_salt"]

    ours = salt("a")
    assert salt("a", COMPLETIONS) == salt("a", resumable=True) == ours
    assert len({ours, salt("b"), salt("b", cache_salt=ours), salt("a", cache_salt="x")}) == 4
    generate(gateway, prompt="a", max_tokens=1)
    assert "cache_salt" not in engine.last


def test_one_key_cannot_take_all_the_streams_or_all_the_memory(new_engine, new_gateway):
    engine, stack = new_engine(), contextlib.ExitStack()
    engine.context = 10**6
    limits = ("--max-streams", "8", "--max-buffered-bytes", 8 << 20)
    server = new_gateway([engine], "--api-key", "a,b", *limits)
    engine.script = [7, HANG]

    def post(name, **body):
        body = {"prompt": "a", "stream": True} | body
        request = server.http.stream("POST", COMPLETIONS, json=body, headers=key(name))
        return stack.enter_context(request).status_code

    def leave():
        stack.close()
        eventually(lambda: server.metric("tokenwire_streams") == engine.running == 0)

    assert [post("a", n=7), post("a"), post("b")] == [200, 429, 200]
    leave()
    large = {"user": "x" * 900_000}
    assert [post("a", **large) for _ in range(4)] == [200, 200, 200, 503]
    assert [post("b", **large), post("b", **large), post("a")] == [200, 503, 200]
    leave()
    assert post("a", **large) == 200

    engine.script = [[7] * 2000] * 20 + [HANG]
    scored = {"prompt": "a", "logprobs": 20, "max_tokens": 10**5}
    assert refusal(server.http.post(COMPLETIONS, json=scored, headers=key("b")), 503)
    stack.close()
