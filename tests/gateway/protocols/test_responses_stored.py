"""What `/v1/responses` takes from stored responses, and what it stores of a request."""

import gc
import json

import pytest
from openai.types.responses import ResponseItem
from pydantic import TypeAdapter

from gateway.protocols.responses.encoder import ResponseEncoder
from tests.support.responses import respond
from tests.support.sse import refusal

PATH = "/v1/responses"
END_OF_TURN = 3
USER = {"role": "user", "content": "Hello"}
ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}}
RUN = {"type": "custom", "name": "run"}
MATH = {"type": "namespace", "name": "math", "description": "", "tools": [ADD, RUN]}
CALL = json.dumps({"name": "math__run", "arguments": {"input": "ls"}})


@pytest.fixture(autouse=True)
def _script(engine, ids):
    engine.script = [*ids(f"<think>one</think>two<tool_call>{CALL}</tool_call>"), END_OF_TURN]


def result_for(response):
    call_id = response["output"][-1]["call_id"]
    return {"type": "custom_tool_call_output", "call_id": call_id, "output": "red"}


def input_items(gateway, response):
    return gateway.http.get(f"{PATH}/{response['id']}/input_items").json()["data"][::-1]


@pytest.mark.parametrize("stream", [False, True])
def test_references_stand_for_their_items(gateway, engine, stream):
    first = respond(gateway, input="Hello", tools=[MATH], stream=stream)
    assert gateway.http.get(f"{PATH}/{first['id']}").json() == first
    items = input_items(gateway, first) + first["output"]
    references = [{"id": items[0]["id"]}]
    references += [{"type": "item_reference", "id": item["id"]} for item in items[1:]]
    for history in (items, references):
        last = respond(gateway, input=[*history, result_for(first)], tools=[MATH])
        assert [item["id"] for item in input_items(gateway, last)[:4]] == [i["id"] for i in items]
    assert engine.requests[-1].prompt == engine.requests[-2].prompt


def test_a_reference_to_no_item_is_refused(gateway):
    def refer_to(*ids):
        return gateway.http.post(PATH, json={"input": [USER, *({"id": i} for i in ids)]})

    kept = respond(gateway, input="Hello")["output"][0]["id"]
    unkept = respond(gateway, input="Hello", store=False)
    assert unkept["store"] is False
    for wanted in ("rs_1", kept + "9", "x" + kept, unkept["output"][0]["id"]):
        assert wanted in refusal(refer_to(wanted), 404).message
    assert "Duplicate" in refusal(refer_to(kept, kept)).message


def test_tools_that_an_item_added_hold_for_the_rest_of_a_chain(gateway, engine):
    more = {"type": "additional_tools", "role": "developer", "tools": [MATH, {"type": "shell"}]}
    first = respond(gateway, input=[more, USER])
    so_far = engine.last.prompt + engine.script
    last = respond(gateway, input=[result_for(first)], previous_response_id=first["id"])
    assert engine.last.prompt[: len(so_far)] == so_far
    assert (last["output"][-1]["namespace"], last["output"][-1]["input"]) == ("math", "ls")


def test_stored_input_fits_the_sdks_types(gateway):
    text = [{"type": "input_text", "text": "a"}]
    items = [
        USER,
        {"type": "additional_tools", "role": "developer", "tools": [MATH]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"role": "assistant", "content": "b"},
        {"type": "function_call", "call_id": "a", "name": "add", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "run", "input": "ls"},
        {"type": "function_call_output", "call_id": "a", "output": text},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "c"},
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "d"}},
    ]
    listed = input_items(gateway, respond(gateway, input=items))
    assert len({item["id"] for item in listed}) == len(items)
    TypeAdapter(list[ResponseItem]).validate_python(listed, strict=True)


def test_a_reply_is_freed_without_a_collection(gateway):
    def count():
        return sum(type(value) is ResponseEncoder for value in gc.get_objects())

    gc.disable()
    try:
        before = count()
        respond(gateway, input="Hello", tools=[MATH])
        assert count() == before
    finally:
        gc.enable()
