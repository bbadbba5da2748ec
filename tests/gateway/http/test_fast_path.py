import re

import pytest

from harness.scripted import chain, paced
from harness.servers import eventually
from tests.support.sse import read_events, unread_stream

PROMPTS = {
    "/v1/generate": {"prompt": "a"},
    "/v1/completions": {"prompt": "a", "echo": True},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
}
RUNNING_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def events_by_choice(gateway, path, body):
    response = gateway.http.post(path, json=PROMPTS[path] | body | {"stream": True})
    assert response.status_code == 200
    events = re.sub(r'"id":"[^"]*"|"created":\d+', "", response.text).split("\n\n")
    return [[event for event in events if f'"index":{i}' in event] for i in range(body["n"])]


@pytest.mark.parametrize("path", PROMPTS)
def test_a_lane_sends_what_the_format_would(new_engine, new_gateway, tmp_path, ids, path):
    """A stream with a stop string takes no lane, so one that cannot match shows what is right."""
    template = tmp_path / "plain.jinja"
    template.write_text("{{ messages[0].content }}")
    engine = new_engine()
    gateway = new_gateway([engine], "--served-model-name", "100%d%b", "--chat-template", template)
    engine.script = paced([*ids('ab %d "철\\\u2028\x00'), ids("two ids"), *ids("z\x01"), 1], 0.002)

    bodies = [{"fields": fields} for fields in (["text"], ["token_ids"], ["text", "token_ids"])]
    bodies += [{"fields": ["bytes"]}, {"fields": ["logprobs"]}, {"n": 2}, {"max_tokens": 6}]
    bodies += [RUNNING_USAGE] * (path != "/v1/generate")
    for body in ({"n": 1} | body for body in bodies):
        expected = events_by_choice(gateway, path, body | {"stop": "🫠"})
        assert min(map(len, expected)) > 5
        assert events_by_choice(gateway, path, body) == expected


def test_a_reader_that_falls_behind_gets_every_id_in_order(new_engine, new_gateway, toy):
    engine = new_engine()
    engine.context = 10**6
    gateway = new_gateway([engine], "--served-model-name", "long" * 250)
    output = chain([5], 20_000)
    engine.script = [step for i in range(0, 20_000, 100) for step in (*output[i : i + 100], 0.005)]
    body = {"prompt": [5], "n": 2, "max_tokens": 20_000, "stream": True, "return_token_ids": True}
    with unread_stream(gateway, "/v1/completions", body) as slow:
        eventually(lambda: gateway.metric("tokenwire_completion_tokens_total") > 16_000)
        chunks = [event["data"] for event in read_events(slow) if "data" in event][:-1]
    for index in range(2):
        choices = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert [i for choice in choices for i in choice["token_ids"]] == output
        assert "".join(choice["text"] for choice in choices) == toy.decode(output)
        assert max(len(choice["token_ids"]) for choice in choices) > 100
