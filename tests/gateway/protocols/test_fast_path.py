import re

import pytest

from gateway.protocols.native import NativeEncoder
from gateway.protocols.openai_chat import ChatCompletionEncoder
from gateway.protocols.openai_completions import CompletionEncoder
from harness.scripted import chain
from tests.support.memory_gateway import MemoryGateway

PROMPTS = {
    "/v1/generate": {"prompt": "a"},
    "/v1/completions": {"prompt": "a", "echo": True},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
}
ENCODERS = dict(
    zip(PROMPTS, (NativeEncoder, CompletionEncoder, ChatCompletionEncoder), strict=True)
)
RUNNING_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@pytest.fixture(scope="module")
def plain(toy, tmp_path_factory):
    """Its model has no markup to parse, and a name that is full of format specifiers."""
    template = tmp_path_factory.mktemp("plain") / "plain.jinja"
    template.write_text("{{ messages[0].content }}")
    with MemoryGateway(toy, served_model_name="100%d%b", chat_template=template) as gateway:
        yield gateway


def events_by_choice(gateway, path, body):
    response = gateway.http.post(path, json=PROMPTS[path] | body | {"stream": True})
    assert response.status_code == 200
    events = re.sub(r'"id":"[^"]*"|"created":\d+', "", response.text).split("\n\n")
    return [[event for event in events if f'"index":{i}' in event] for i in range(body["n"])]


@pytest.mark.parametrize("path", PROMPTS)
def test_the_fast_path_sends_what_the_encoder_would(plain, ids, path):
    """A stream with a stop string takes no fast path, so one that cannot match shows what is right."""
    plain.engines[0].script = [*ids('ab %d "철\\\u2028\x00'), ids("two ids"), *ids("z\x01"), 1]

    bodies = [{"fields": fields} for fields in (["text"], ["token_ids"], ["text", "token_ids"])]
    bodies += [{"fields": ["bytes"]}, {"fields": ["logprobs"]}, {"n": 2}, {"max_tokens": 6}]
    bodies += [RUNNING_USAGE] * (path != "/v1/generate")
    for body in ({"n": 1} | body for body in bodies):
        expected = events_by_choice(plain, path, body | {"stop": "🫠"})
        assert min(map(len, expected)) > 5
        assert events_by_choice(plain, path, body) == expected


@pytest.mark.parametrize("path", PROMPTS)
def test_the_encoder_sees_only_a_few_tokens_of_a_long_stream(plain, monkeypatch, path):
    calls, encode = [], ENCODERS[path].event
    monkeypatch.setattr(ENCODERS[path], "event", lambda *a: calls.append(a) or encode(*a))
    plain.engines[0].script = chain([5], 200)
    body = {"n": 2, "max_tokens": 200, "fields": ["token_ids", "text"]}

    assert min(map(len, events_by_choice(plain, path, body))) >= 200
    assert len(calls) < 40
    calls.clear()
    events_by_choice(plain, path, body | {"stop": "🫠"})
    assert len(calls) == 400
