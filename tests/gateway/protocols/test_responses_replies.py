"""What `/v1/responses` answers: its items, events, usage and endings."""

import json
from unittest import mock

import pytest
from jsonschema import Draft202012Validator

from gateway.conversations.conversation import RecordedTurn
from gateway.engines.base import Delta
from gateway.errors import UnavailableError
from harness.scripted import HANG
from tests.support.memory_engine import BREAK
from tests.support.responses import checked_events, events_of, respond, text_of
from tests.support.sse import refusal

PATH = "/v1/responses"
END_OF_TURN = 3
ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}}
RUN = {"type": "custom", "name": "run"}
MATH = {"type": "namespace", "name": "math", "description": "Sums.", "tools": [ADD, RUN]}
LOGPROBS = ["message.output_text.logprobs"]
THOUGHT = "<think>one two</think>"

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["collected", "streamed"])


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture
def say(engine, ids):
    def say(text, end=END_OF_TURN):
        engine.script = [*ids(text), end]

    return say


def stream_of(gateway, **body):
    return checked_events(gateway.http.post(PATH, json={"stream": True} | body).content)


def names_of(events):
    """With each run of deltas once."""
    names = [event["type"].removeprefix("response.") for event in events]
    return [name for i, name in enumerate(names) if name not in names[max(i - 1, 0) : i]]


def said(response):
    return [(item["type"], text_of(item), item["status"]) for item in response["output"]]


@both_ways
def test_an_item_for_each_part(gateway, engine, say, ids, stream):
    say(text := THOUGHT + "Hello 철 😀" + call("add", '{"a": 1}') + call("add", "{}"))
    response = respond(gateway, input="Hello", tools=[ADD], stream=stream)
    assert said(response) == [
        ("reasoning", "one two", "completed"),
        ("message", "Hello 철 😀", "completed"),
        ("function_call", '{"a": 1}', "completed"),
        ("function_call", "{}", "completed"),
    ]
    assert len({item["id"] for item in response["output"]}) == 4
    assert (response["status"], response["top_p"]) == ("completed", 0.9)
    prompt, output = len(engine.last.prompt), len(ids(text)) + 1
    assert response["usage"] == {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": len(ids(THOUGHT))},
        "total_tokens": prompt + output,
    }


def test_the_order_of_events(gateway, say):
    def item(*names):
        return ["output_item.added", *names, "output_item.done"]

    def with_part(part, text):
        return item(f"{part}.added", f"{text}.delta", f"{text}.done", f"{part}.done")

    say(THOUGHT + "Hello" + call("add", "{}") + call("run", '{"input": "ls"}'))
    assert names_of(stream_of(gateway, input="Hello", tools=[ADD, RUN])) == [
        *("created", "in_progress"),
        *with_part("content_part", "reasoning_text"),
        *with_part("content_part", "output_text"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]
    say(THOUGHT)
    events = stream_of(gateway, input="Hello", reasoning={"summary": "auto"})
    assert names_of(events)[2:-1] == with_part("reasoning_summary_part", "reasoning_summary_text")
    assert events[-1]["response"]["output"][0]["content"] == []


def test_the_sdk_follows_a_stream(sdk, say):
    say(THOUGHT + "Hello world" + call("add", '{"a": 1}'))
    with sdk.responses.stream(model="toy", input="Hello", tools=[ADD]) as stream:
        seen = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert seen[-1] == response.output_text == "Hello world"
    assert response.output[-1].arguments == '{"a": 1}'


@both_ways
def test_calls_come_back_under_the_clients_names(gateway, say, stream):
    code = 'print("철")\n'
    say(
        call("math__run", json.dumps({"input": code})) + call("math__add", "{}") + call("add", "{}")
    )
    output = respond(gateway, input="Hello", tools=[MATH, ADD], stream=stream)["output"]
    assert [(i["type"], i.get("namespace"), i["name"], text_of(i)) for i in output] == [
        ("custom_tool_call", "math", "run", code),
        ("function_call", "math", "add", "{}"),
        ("function_call", None, "add", "{}"),
    ]


@both_ways
def test_a_reply_with_nothing_in_it_has_an_empty_message(gateway, say, stream):
    say("")
    assert said(respond(gateway, input="Hello", stream=stream)) == [("message", "", "completed")]


@both_ways
def test_a_cut_reply_is_incomplete(gateway, say, ids, stream):
    say(THOUGHT + "Hello world")
    length = len(ids(THOUGHT + "Hello"))
    response = respond(gateway, input="Hello", max_output_tokens=length, stream=stream)
    assert said(response) == [
        ("reasoning", "one two", "completed"),
        ("message", "Hello", "incomplete"),
    ]
    assert response["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize("end", [END_OF_TURN, Delta("", [], finish_reason="length")])
def test_a_broken_call_stays_as_it_was_written(gateway, say, end):
    say(call("add", "{}") + '<tool_call>\n{"name": "add", "arguments": {"city": "Pari', end)
    response = respond(gateway, input="Hello", tools=[ADD], stream=True)
    assert response["status"] == "incomplete"
    assert said(response) == [
        ("function_call", "{}", "completed"),
        ("function_call", '{"city": "Pari', "incomplete"),
    ]


def test_a_failure_in_a_stream_ends_it_as_failed(gateway, engine, ids):
    scripts = iter([[*ids("Hello"), BREAK]])
    engine.script = lambda _: next(scripts, [BREAK])
    events = stream_of(gateway, input="Hello")
    response = events[-1]["response"]
    assert (events[-1]["type"], response["error"]["code"]) == ("response.failed", "server_error")
    assert said(response) == [("message", "Hello", "incomplete")]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_turn_that_cannot_be_stored_fails_with_no_gap(gateway, engine, ids, steps):
    said = [*ids("Hello"), END_OF_TURN]
    engine.script = [said] if steps == 1 else [said[:-1], said[-1:]]
    body = {"input": "Hello", "stream": True}
    with mock.patch.object(RecordedTurn, "commit", side_effect=UnavailableError("store_down", "")):
        names = names_of(events_of(gateway.http.post("/conversations/a" + PATH, json=body).content))
    assert (names[0], names[-1]) == ("created", "failed")
    assert "output_item.done" not in names


def test_the_logprobs_that_a_stream_keeps_count_in_the_budget(new_gateway, ids):
    gateway = new_gateway()
    gateway.engines[0].script = [*[ids(" red") * 10] * 20, 2.0, END_OF_TURN]
    reply = gateway.start(PATH, {"input": "Hello", "stream": True, "top_logprobs": 20})
    gateway.pass_time(1)
    assert gateway.parts.budget.held > 200 * 21 * 12
    gateway.pass_time(2)
    reply.finish()
    assert gateway.parts.budget.held == 0


@pytest.mark.parametrize(
    "given",
    ["Hello " * 5000, [{"role": "user", "content": ""}] * 2049, [{"type": "reasoning"}] * 8193],
    ids=["tokens", "messages", "items"],
)
def test_an_overflow_is_a_failed_response_only_in_a_stream(gateway, given):
    body = {"input": given}
    error = refusal(gateway.http.post(PATH, json=body))
    assert (error.code, error.param) == ("context_length_exceeded", "input")
    reply = gateway.http.post(PATH, json=body | {"stream": True})
    assert reply.headers["content-type"].startswith("text/event-stream")
    events = events_of(reply.content)
    assert names_of(events) == ["created", "in_progress", "failed"]
    assert events[-1]["response"]["error"] == {"code": error.code, "message": error.message}
    assert refusal(gateway.http.post(PATH, json={"input": "a", "stream": True, "model": "b"}), 404)


@pytest.mark.parametrize(
    ("before", "names"),
    [
        ("", {"created", "in_progress"}),
        ("Hello", {"output_text.delta"}),
        (call("add", "{}"), {"in_progress"}),
    ],
)
def test_a_stream_that_waits_gets_events(new_gateway, ids, before, names):
    gateway = new_gateway()  # Time that other tests skipped would count as silence.
    gateway.engines[0].script = [*ids(before), 50.0, *ids(" world"), END_OF_TURN]
    reply = gateway.start(PATH, {"input": "Hello", "tools": [ADD], "stream": True})
    gateway.pass_time(1)
    sent = len(reply.body)
    gateway.pass_time(20)
    gateway.pass_time(20)
    early = reply.body[:sent].count(b"\n\n")
    assert set(names_of(events_of(reply.body)[early:])) == names
    gateway.pass_time(20)
    assert text_of(checked_events(reply.finish().content)[-1]["response"]["output"][-1])


def test_a_client_that_leaves_ends_the_generation(gateway, engine, ids):
    engine.script = [*ids("Hello"), HANG]
    reply = gateway.start(PATH, {"input": "Hello", "stream": True})
    assert engine.load
    reply.disconnect()
    assert not engine.load


@both_ways
@pytest.mark.parametrize("text", ["think of 철 😀", "one two", "h"])
def test_logprobs_are_those_of_the_text(gateway, say, ids, stream, text):
    say(THOUGHT + "\n\n" + text + call("add", '{"a": 1}') + "\nup")
    body = {"input": "Hello", "tools": [ADD], "include": LOGPROBS, "top_logprobs": 2}
    _, first, _, last = respond(gateway, **body, stream=stream)["output"]
    for message in (first, last):
        (part,) = message["content"]
        spelled = b"".join(bytes(entry["bytes"]) for entry in part["logprobs"])
        assert spelled.decode() == part["text"]
    entries = first["content"][0]["logprobs"]
    assert len(entries) == len(ids(text))
    assert [top["logprob"] for top in entries[0]["top_logprobs"]] == [-0.5, -1.5]


def test_deltas_have_each_logprob_once(gateway, say):
    say(THOUGHT + "Hello 철")
    events = stream_of(gateway, input="Hello", include=LOGPROBS)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    whole = events[-1]["response"]["output"][1]["content"][0]["logprobs"]
    assert [entry for delta in deltas for entry in delta["logprobs"]] == whole != []


@both_ways
def test_token_ids(gateway, engine, say, stream):
    say(THOUGHT + "Hello")
    response = respond(gateway, input="Hello", return_token_ids=True, stream=stream)
    assert response["prompt_token_ids"] == engine.last.prompt
    assert response["token_ids"] == engine.script


def test_the_end_of_a_long_reply_is_sent_in_pieces(new_gateway, toy, ids):
    gateway = new_gateway()
    (engine,) = gateway.add_model("long", toy, context_length=1 << 17).ready
    steps = [ids(" yellow") * 1000] * 20
    engine.script = [ids("<think>"), *steps, ids("</think>"), *steps, 1.0, END_OF_TURN]
    reply = gateway.start(PATH, {"model": "long", "input": "Hello", "stream": True})
    with mock.patch.object(reply, "write", wraps=reply.write) as write:
        gateway.pass_time(2)
        response = checked_events(reply.finish().content)[-1]["response"]
    assert [len(text_of(item).split()) for item in response["output"]] == [20_000] * 2
    assert max(len(call.args[0]) for call in write.call_args_list) < 100_000


@pytest.mark.shared
@pytest.mark.parametrize("length", [None, 8])
def test_events_fit_the_schema_of_open_responses(gateway, say, data, length):
    """It has other names for the events of `reasoning_text`, and no custom tools."""
    components = json.loads((data / "open-responses-openapi.json").read_text())["components"]
    schema_names = {
        schema["properties"]["type"]["enum"][0]: name
        for name, schema in components["schemas"].items()
        if name.endswith("StreamingEvent")
    }
    say(THOUGHT + "Hello world red" + call("add", "{}"))
    body = {"tools": [ADD], "reasoning": {"summary": "auto"}, "max_output_tokens": length}
    for event in stream_of(gateway, input="Hello", top_logprobs=1, **body):
        schema = {"$ref": f"#/components/schemas/{schema_names[event['type']]}"}
        Draft202012Validator(schema | {"components": components}).validate(event)
