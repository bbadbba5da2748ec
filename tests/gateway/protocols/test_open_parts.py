"""A chat's fast path sends the bytes, and keeps the records, that its slow path would."""

import itertools
import json
import random
import re

import pytest

from gateway.engines.base import Delta, TokenInfo
from gateway.http.sinks.event_template import FastPaths
from gateway.serving.parsed_reply import ParsedReply
from harness.tools import TOOLS
from tests.gateway.conversations.client import without_ids
from tests.support.memory_gateway import MemoryGateway

ASKED = [{"role": "user", "content": "a"}]
FIND = TOOLS[0]["function"]
CUSTOM = {"type": "custom", "custom": {"name": "patch"}}
USAGE = {"include_usage": True, "continuous_usage_stats": True}
PROTOCOLS = {
    "/v1/chat/completions": (
        {"messages": ASKED},
        {"tools": [*TOOLS, CUSTOM]},
        [
            {"n": 2},
            {"max_tokens": 30},
            {"return_token_ids": True},
            {"fields": ["token_ids"]},
            {"fields": ["text", "bytes"]},
            {"logprobs": True},
            {"include_reasoning": False},
            {"skip_special_tokens": False},
            {"stream_options": USAGE},
        ],
    ),
    "/v1/responses": (
        {"input": ASKED},
        {"tools": [{"type": "function", **FIND}, {"type": "custom", "name": "patch"}]},
        [
            {"store": False},
            {"max_output_tokens": 30},
            {"return_token_ids": True},
            {"include": ["message.output_text.logprobs"]},
            {"reasoning": {"summary": "auto"}},
        ],
    ),
    "/v1/messages": (
        {"messages": ASKED, "max_tokens": 999},
        {"tools": [{"name": "find", "input_schema": FIND["parameters"]}]},
        [
            {"max_tokens": 30},
            {"return_token_ids": True},
            {"thread": {"type": "create"}},
            {"thinking": {"type": "adaptive"}},
            {"thinking": {"type": "adaptive", "display": "omitted"}},
        ],
    ),
}
"""For each path: the least request, its tools, and options that change a stream's events."""
WORDS = [" red", " green", "Hello", ".", "\n", " ", "%d", '"', "\\", "철", "\u2028", "\x01", "<s>"]
END = 1
RANDOM_VALUES = re.compile(r'"(?:\w*id|created\w*|completed_at)": ?(?:"[^"]*"|\d{10})')
_names = itertools.count()


@pytest.fixture(scope="module")
def plain(toy, tmp_path_factory):
    """Its model has no markup to parse."""
    template = tmp_path_factory.mktemp("plain") / "plain.jinja"
    template.write_text("{{ messages[0].content }}")
    with MemoryGateway(toy, chat_template=template) as gateway:
        yield gateway


def random_reply(chance):
    def prose():
        return "".join(chance.choices(WORDS, [9, 9, 9, *[1] * 10], k=chance.randrange(1, 14)))

    def call():
        name, key = chance.choice([("find", "city"), ("patch", "input")])
        arguments = json.dumps({key: prose()}, ensure_ascii=False)
        return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'

    parts = [f"<think>{prose()}</think>", prose(), call(), call(), prose()]
    return prose().join(part for part in parts if chance.random() < 0.7) or prose()


def random_steps(token_ids, chance):
    """Most have one id. After some, the client stops reading for a while."""
    steps = []
    while token_ids:
        size = chance.choice([1] * 12 + [3])
        steps += [token_ids[:size], *[1.0] * (chance.random() < 0.03)]
        token_ids = token_ids[size:]
    return [*steps, [END]]


def scripted(steps, request):
    """Each id has a logprob of its own, so that one out of place would show."""
    logprobs = (-n / 8 for n in itertools.count())
    for step in steps:
        if isinstance(step, list) and request.sampling.logprobs is not None:
            yield Delta("", step, None, [TokenInfo(next(logprobs), []) for _ in step])
        else:
            yield step


def run(gateway, path, body, steps, *, in_conversation):
    """The stream's events, and the export of its conversation or stored response."""
    gateway.engines[0].script = lambda request: scripted(steps, request)
    conversation = f"/conversations/{next(_names)}" * in_conversation
    reply = gateway.start(conversation + path, body | {"stream": True})
    for number in range(steps.count(1.0)):
        (reply.read_on if number % 2 else reply.stop_reading)()
        gateway.loop.now += 1
        gateway.settle()
    reply.read_on()
    response = reply.finish()
    assert response.status_code == 200, response.text
    events = RANDOM_VALUES.sub("", response.text).split("\n\n")
    if not in_conversation and path == "/v1/responses" and "store" not in body:
        conversation = f"/conversations/{re.search('resp_[0-9a-f]+', response.text)[0]}"
    branches = without_ids(gateway.http.get(conversation)) if conversation else []
    return events, branches


@pytest.mark.parametrize("path", PROTOCOLS)
@pytest.mark.parametrize("is_parsed", [False, True])
@pytest.mark.parametrize("in_conversation", [False, True])
def test_both_paths_give_the_same(
    gateway, plain, ids, monkeypatch, path, is_parsed, in_conversation
):
    chance = random.Random(f"{path} {is_parsed} {in_conversation}")
    least, tools, options = PROTOCOLS[path]
    gateway = gateway if is_parsed else plain
    for option in [{}] * 6 + options:
        body = least | (tools if is_parsed else {}) | option
        steps = random_steps(ids(random_reply(chance)), chance)
        fast = run(gateway, path, body, steps, in_conversation=in_conversation)
        with monkeypatch.context() as patch:
            patch.setattr(FastPaths, "of_choice", lambda *_: None)
            assert fast == run(gateway, path, body, steps, in_conversation=in_conversation)
        assert len(fast[0]) > 3


@pytest.mark.parametrize("path", PROTOCOLS)
@pytest.mark.parametrize("in_conversation", [False, True])
def test_few_tokens_of_any_part_reach_the_encoder(gateway, ids, monkeypatch, path, in_conversation):
    updates, event = [], ParsedReply.event
    monkeypatch.setattr(ParsedReply, "event", lambda *a: updates.append(a) or event(*a))
    words = " red green" * 100
    call = json.dumps({"name": "find", "arguments": {"city": words}})
    steps = [[i] for i in ids(f"<think>{words}</think>{words}<tool_call>{call}</tool_call>")]
    least, tools, _ = PROTOCOLS[path]

    events, _ = run(gateway, path, least | tools, [*steps, [END]], in_conversation=in_conversation)

    assert len(events) > 600
    assert len(updates) < 60


def test_a_long_part_is_recorded_whole(gateway, ids):
    steps = [[i] for i in [*ids(" red green" * 400), END]]
    _, (branch,) = run(gateway, "/v1/responses", {"input": ASKED}, steps, in_conversation=False)
    assert branch["token_ids"][-len(steps) :] == [i for (i,) in steps]
    assert branch["logprobs"][-len(steps) :] == [-n / 8 for n in range(len(steps))]


def test_only_a_conversation_fails_if_logprobs_stop_coming(gateway, engine, ids):
    engine.script = [*ids(" red" * 10), Delta("", ids(" red")), END]
    body = {"messages": ASKED, "stream": True}
    response = gateway.http.post("/conversations/unscored/v1/chat/completions", json=body)
    assert "The engine left out logprobs." in response.text

    engine.script = [*ids(" red" * 10), Delta("", ids(" red")), END]
    response = gateway.http.post("/v1/responses", json={"input": "a", "stream": True})
    assert "event: response.completed" in response.text
    assert f'"text":"{" red" * 11}"' in response.text
