"""When a reply's headers and events go, and what a client that is behind gets."""

import pytest

from gateway.engines.base import Delta
from gateway.errors import BadRequestError
from harness.scripted import HANG, chain, paced
from tests.support.memory_engine import BREAK, REFUSE
from tests.support.sse import Streamed, generate, read_events, refusal

EOS = 1
JSON = {"response_format": {"type": "json_object"}}
CHAT = {"messages": [{"role": "user", "content": "up"}]}


def test_headers_wait_only_a_moment_for_the_first_token(gateway, engine):
    engine.script = [HANG]
    reply = gateway.start("/v1/generate", {"prompt": [5]})
    assert reply.status is None
    gateway.pass_time(1)
    assert reply.status == 200
    reply.disconnect()


def test_headers_wait_for_every_prompt_that_only_the_engine_can_judge(gateway, engine):
    engine.script = lambda request: [7, 8, HANG] if request.prompt == [5] else [5.0, REFUSE]
    reply = gateway.start("/v1/completions", {"prompt": [[5], [6]], "stream": True} | JSON)
    gateway.pass_time(1)
    assert reply.status is None
    gateway.pass_time(5)
    assert refusal(reply.finish()).code == "engine_refused"


def test_output_from_before_the_headers_outlives_a_broken_engine(gateway, engine):
    engine.script = [Delta("", [7], failure=BREAK)]
    reply = generate(gateway, prompt=[5])
    assert (reply.ids, reply.error["code"]) == ([7], "engine_failed")


def test_nothing_is_written_to_a_client_that_is_behind(gateway, engine, toy):
    output = chain([5], 30)
    engine.script = [*output[:10], 1.0, *output[10:20], 2.0, *output[20:]]
    reply = gateway.start("/v1/generate", {"prompt": [5], "max_tokens": 30})
    reply.stop_reading()
    written = len(reply.body)
    gateway.pass_time(1.5)
    assert len(reply.body) == written
    reply.read_on()
    gateway.pass_time(3)

    streamed = Streamed.of(read_events(reply.finish()))
    assert (streamed.ids, streamed.text) == (output, toy.decode(output))
    assert [len(event["token_ids"]) for event in streamed.events] == [1] * 10 + [10] + [1] * 10


def test_no_choice_writes_while_another_sends_a_large_event(gateway, engine):
    """Its event goes in pieces, at the client's pace, and a token between two would cut it."""
    large = [7] * 3000

    def script(request):
        if request.prompt == [5]:
            return [*[7] * 9, 1.0, large, 5.0, EOS]
        return [*[8] * 9, *paced([8, 8, 8], 1), EOS]

    engine.script = script
    body = {"prompt": [[5], [6]] * 32, "stream": True, "max_tokens": 4000, "fields": ["token_ids"]}
    reply = gateway.start("/v1/completions", body)
    reply.delay_sends()
    gateway.pass_time(1.5)
    written = len(reply.body)
    gateway.pass_time(1.5)
    assert len(reply.body) == written
    reply.read_on()
    for _ in range(4):
        gateway.pass_time(2)

    chunks = [event["data"] for event in read_events(reply.finish()) if "data" in event][:-1]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    for index, expected in enumerate([[7] * 3009, [8] * 12]):
        assert [i for c in choices if c["index"] == index for i in c["token_ids"]] == [
            *expected,
            EOS,
        ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_that_cannot_be_stored_never_looks_finished(gateway, engine, monkeypatch, stream):
    async def refuse(*_):
        raise BadRequestError("No room.")

    monkeypatch.setattr(gateway.parts.conversations, "commit", refuse)
    engine.script = [7, 8, EOS]
    path = f"/conversations/unstored-{stream}/v1/chat/completions"
    text = gateway.http.post(path, json=CHAT | {"stream": stream}).text
    assert "No room." in text and '"finish_reason":"stop"' not in text
