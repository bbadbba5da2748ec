"""What `/v1/messages` makes of a model's output, streamed and collected."""

import json

import pytest

from gateway.chat.messages import Reasoning, Text
from gateway.engines.base import Delta
from gateway.protocols.anthropic.history import decode_messages
from harness.scripted import HANG
from schemas.anthropic import MessagesRequest
from tests.support.anthropic_api import (
    CALL,
    END_OF_TURN,
    HI,
    PATH,
    WEATHER,
    collected,
    events_of,
    folded,
    post,
    reply,
    request,
)
from tests.support.memory_engine import BREAK

both_ways = pytest.mark.parametrize("stream", [False, True])


def kinds(message):
    return [block["type"] for block in message["content"]]


@both_ways
def test_thinking_text_and_calls_are_blocks_in_order(gateway, engine, ids, stream):
    engine.script = [*ids(f"<think>one 철</think>Hello 100%s{CALL}{CALL}"), END_OF_TURN]
    message = reply(gateway, stream, tools=[WEATHER])
    thinking, text, first, second = message["content"]
    assert (thinking["thinking"], text["text"]) == ("one 철", "Hello 100%s")
    assert thinking["signature"]
    assert first["name"] == "weather" and first["id"] != second["id"]
    assert first["input"] == ('{"city": "Paris"}' if stream else {"city": "Paris"})
    assert (message["stop_reason"], message["stop_sequence"]) == ("tool_use", None)
    assert message["id"].startswith("msg_") and message["model"] == "toy"
    assert message["usage"] == {
        "input_tokens": len(engine.last.prompt),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "output_tokens": len(engine.script),
        "output_tokens_details": {"thinking_tokens": len(ids("<think>one 철</think>"))},
    }


@both_ways
@pytest.mark.parametrize(
    ("fields", "text", "ending"),
    [
        ({}, "one two three", ("end_turn", None)),
        ({"max_tokens": 2}, "one two", ("max_tokens", None)),
        ({"stop_sequences": ["up", "o th"]}, "one tw", ("stop_sequence", "o th")),
        ({"stop_sequences": ["one"]}, "", ("stop_sequence", "one")),
        ({"max_tokens": 0}, "", ("max_tokens", None)),
    ],
)
def test_it_says_why_it_stopped(gateway, engine, ids, stream, fields, text, ending):
    engine.script = [*ids("one two three"), END_OF_TURN]
    message = reply(gateway, stream, **fields)
    assert message["content"] == ([{"type": "text", "text": text}] if text else [])
    assert (message["stop_reason"], message["stop_sequence"]) == ending


def test_a_collected_input_has_the_models_digits(gateway, engine, ids):
    arguments = '{"a": 1.10, "b": 123456789012345678901234567890, "c": 1E3}'
    engine.script = [*ids(CALL.replace('{"city": "Paris"}', arguments)), END_OF_TURN]
    response = post(gateway, tools=[WEATHER])
    assert kinds(collected(response)) == ["tool_use"]
    assert f'"input":{arguments}' in response.text


@pytest.mark.parametrize("is_cut_by_the_limit", [False, True])
def test_a_broken_call_is_never_one_to_run(gateway, engine, ids, is_cut_by_the_limit):
    written = ids(CALL.partition("is")[0])
    engine.script = [*written, END_OF_TURN]
    fields = {"tools": [WEATHER], "max_tokens": len(written) if is_cut_by_the_limit else 200}
    streamed = reply(gateway, True, **fields)
    assert [block["input"] for block in streamed["content"]] == ['{"city": "Par']
    assert streamed["stop_reason"] == "max_tokens"
    assert kinds(reply(gateway, False, **fields)) == ["text"]


@both_ways
def test_cached_tokens_are_not_input_tokens(gateway, engine, ids, stream):
    engine.script = [Delta("", ids("one"), cached_tokens=4), END_OF_TURN]
    response = post(gateway, stream=stream)
    usage = (folded if stream else collected)(response)["usage"]
    length = len(engine.last.prompt)
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (length - 4, 4)
    if stream:
        first = events_of(response)[0]["message"]["usage"]
        assert first["input_tokens"] + first["cache_read_input_tokens"] == length


@both_ways
def test_omitted_thinking_comes_back_in_its_signature(gateway, engine, ids, stream):
    engine.script = [*ids("<think>one 철</think>two"), END_OF_TURN]
    content = reply(gateway, stream, thinking={"type": "adaptive", "display": "omitted"})["content"]
    assert [block.get("thinking", block.get("text")) for block in content] == ["", "two"]
    body = MessagesRequest(**request(messages=[*HI, {"role": "assistant", "content": content}]))
    assert decode_messages(body.messages)[-1].parts == (Reasoning("one 철"), Text("two"))


@both_ways
def test_disabled_thinking_gives_no_block_even_if_the_model_thinks(gateway, engine, ids, stream):
    engine.script = [*ids("<think>one</think>two"), END_OF_TURN]
    always = {"enable_thinking": True}
    message = reply(gateway, stream, thinking={"type": "disabled"}, chat_template_kwargs=always)
    assert message["content"] == [{"type": "text", "text": "two"}]


def test_token_ids_are_all_returned_once(gateway, engine, ids):
    engine.script = [*ids(f"<think>one</think>철 {CALL}"), END_OF_TURN]
    fields = {"tools": [WEATHER], "return_token_ids": True}
    message = reply(gateway, False, **fields)
    assert (message["prompt_token_ids"], message["token_ids"]) == (
        engine.last.prompt,
        engine.script,
    )
    events = events_of(post(gateway, stream=True, **fields))
    assert events[0]["message"]["prompt_token_ids"] == engine.last.prompt
    assert [i for event in events for i in event.get("token_ids", ())] == engine.script
    assert "token_ids" not in post(gateway, stream=True).text


def test_a_quiet_stream_starts_its_message_and_pings(gateway, engine, ids):
    engine.script = [100.0, *ids("one"), END_OF_TURN]
    waiting = gateway.start(PATH, request(stream=True))
    for _ in range(6):
        gateway.pass_time(20)
    response = waiting.finish()
    assert [event["type"] for event in events_of(response)[:3]] == ["message_start", "ping", "ping"]
    assert folded(response)["content"] == [{"type": "text", "text": "one"}]


def test_a_failure_in_a_stream_is_an_error_event(gateway, engine, ids):
    engine.script = [*ids("one two"), BREAK]
    events = events_of(post(gateway, stream=True))
    assert events[-2]["type"] == "content_block_delta"
    assert events[-1]["error"]["type"] == "api_error"


def test_a_client_that_leaves_ends_the_generation(gateway, engine, ids):
    engine.script = [*ids("one"), HANG]
    waiting = gateway.start(PATH, request(stream=True))
    assert engine.load == 1
    waiting.disconnect()
    assert engine.load == 0


@both_ways
def test_a_long_reply_arrives_whole(new_gateway, toy, ids, stream):
    gateway = new_gateway()
    (engine,) = gateway.add_model("long", toy, context_length=1 << 17).ready
    words = " yellow" * 10_000
    arguments = {"city": words}
    call = CALL.replace('{"city": "Paris"}', json.dumps(arguments))
    engine.script = [ids(f"<think>a{words}</think>b{words}{call}"), END_OF_TURN]
    fields = {"model": "long", "max_tokens": 10**6, "tools": [WEATHER], "return_token_ids": True}
    thinking, text, use = reply(gateway, stream, **fields)["content"]
    assert (thinking["thinking"], text["text"]) == (f"a{words}", f"b{words}")
    assert use["input"] == (json.dumps(arguments) if stream else arguments)
