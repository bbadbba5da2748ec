"""Custom tools, the older functions, and allowed tools."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.protocols.custom_tools import InputReader
from schemas.openai import ChatCompletion
from tests.gateway.conversations.client import Client
from tests.support.chats import chat_input
from tests.support.sse import refusal

END_OF_TURN = 3
HELLO = {"model": "toy", "messages": [{"role": "user", "content": "Hello"}]}
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
FUNCTION = {"type": "function", "function": ADD}
GRAMMAR = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: WORD"}}
CUSTOM = {"type": "custom", "custom": {"name": "run", "description": "Runs.", "format": GRAMMAR}}
CODE = 'print("철 😀")\n\\d'


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def read(*pieces):
    reader = InputReader()
    return [*map(reader.feed, pieces), reader.finish()]


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_an_input_streams_and_joins_to_the_text(text, is_ascii, size):
    arguments = json.dumps({"input": text}, ensure_ascii=is_ascii)
    *early, last = read(*[arguments[i : i + size] for i in range(0, len(arguments), size)])
    assert ("".join(early), last) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"input": "a", "b": 1}', "a"),
        ('{"b": 1, "input": "a"}', "a"),
        ('{"code": "a"}', "a"),
        ("{}", ""),
        ('{"input": "a\nb \\d \\ud83d."}', "a\nb \\d \\ud83d."),
        ('{"input": "say "hi""}', 'say "hi""}'),
        ('{"input": "cut \\u00', "cut \\u00"),
        ('{"a": "x", "b": "y"}', '{"a": "x", "b": "y"}'),
        ('{"code": "\\ud83d"}', '{"code": "\\ud83d"}'),
    ],
)
def test_arguments_of_another_shape(arguments, text):
    assert "".join(read(arguments)) == "".join(read(*arguments)) == text


def test_a_custom_tool_beside_a_function(sdk, engine, ids, toy):
    said = call("run", json.dumps({"input": CODE})) + call("add", '{"a": 1}')
    engine.script = [*ids(said), END_OF_TURN]
    reply = sdk.chat.completions.create(**HELLO, tools=[CUSTOM, FUNCTION])
    ChatCompletion(**reply.model_dump())
    run, add = reply.choices[0].message.tool_calls
    assert (run.type, run.custom.name, run.custom.input) == ("custom", "run", CODE)
    assert (add.type, json.loads(add.function.arguments)) == ("function", {"a": 1})
    assert "Runs.\\n\\nThe input must match this Lark grammar:\\nstart: WORD" in toy.decode(
        engine.last.prompt
    )

    chunks = sdk.chat.completions.create(**HELLO, tools=[CUSTOM, FUNCTION], stream=True)
    pieces = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or ()]
    assert (pieces[0].type, pieces[0].custom["name"]) == ("custom", "run")
    inputs = [piece.custom["input"] for piece in pieces if piece.index == 0]
    assert "".join(inputs) == CODE and len(inputs) > 5
    assert json.loads("".join(p.function.arguments for p in pieces if p.index == 1)) == {"a": 1}


def test_functions_are_answered_with_one_function_call(sdk, engine, ids):
    engine.script = [*ids(call("add", '{"a": 1}') + call("add", '{"a": 2}')), END_OF_TURN]
    (choice,) = sdk.chat.completions.create(**HELLO, functions=[ADD]).choices
    called = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (called.name, json.loads(called.arguments)) == ("add", {"a": 1})

    chunks = sdk.chat.completions.create(**HELLO, functions=[ADD], stream=True)
    choices = [chunk.choices[0] for chunk in chunks]
    pieces = [choice.delta.function_call for choice in choices if choice.delta.function_call]
    assert [piece.name for piece in pieces if piece.name] == ["add"]
    assert "".join(piece.arguments for piece in pieces) == called.arguments
    assert choices[-1].finish_reason == "function_call"
    assert not any(choice.delta.tool_calls for choice in choices)


def test_functions_choose_as_tools_do():
    named = {"type": "function", "function": {"name": "add"}}
    assert chat_input(**HELLO, functions=[ADD], function_call={"name": "add"}) == chat_input(
        **HELLO, tools=[FUNCTION], tool_choice=named, parallel_tool_calls=False
    )


@pytest.mark.parametrize(
    ("offer", "said", "role"),
    [
        ({"functions": [ADD]}, call("add", '{"a":1}'), "function"),
        ({"tools": [CUSTOM]}, call("run", '{"input":"a\\u0062"}'), "tool"),
        ({"tools": [CUSTOM]}, call("run", '{"code": "ab"}'), "tool"),
        ({"tools": [CUSTOM], "include_reasoning": False}, "<think>hm</think>" + call("run", "{}"), "tool"),
    ],
)  # fmt: skip
def test_a_conversation_stays_exact(gateway, engine, ids, offer, said, role):
    client, engine.script = Client(gateway), [*ids(said), END_OF_TURN]
    messages = client.grow(HELLO["messages"], "started", **offer)
    sampled = engine.last.prompt + engine.script
    client.grow([*messages, {"role": role, "name": "f", "content": "6"}], "extended", **offer)
    assert engine.last.prompt[: len(sampled)] == sampled


def test_allowed_tools():
    tools, run = [FUNCTION, CUSTOM], {"type": "custom", "custom": {"name": "run"}}
    chat = chat_input(**HELLO, tools=tools, tool_choice=allowed("required", run))
    assert (chat.tool_choice, chat.allowed_tools, len(chat.tools)) == ("required", {"run"}, 2)
    assert chat_input(**HELLO, tools=tools, tool_choice=allowed("auto")).tool_choice == "none"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [CUSTOM, {"type": "function", "function": {"name": "run"}}]}, "tools"),
        ({"tools": [CUSTOM], "tool_choice": allowed("auto", FUNCTION)}, "tool_choice"),
        ({"tools": [CUSTOM], "tool_choice": allowed("required")}, "tool_choice"),
        ({"tools": [FUNCTION], "function_call": "none"}, "function_call"),
        ({"functions": [ADD], "function_call": {"name": "other"}}, "function_call"),
        ({"functions": [ADD], "tool_choice": "required"}, "functions"),
        ({"functions": [{}]}, "functions[0].name"),
    ],
)
def test_choices_that_make_no_sense(gateway, body, param):
    assert refusal(gateway.http.post("/v1/chat/completions", json=HELLO | body)).param == param
