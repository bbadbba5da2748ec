import json

import jsonschema
import pytest

from gateway.chat.forced_calls import forced_call_grammar
from harness.tools import TOOLS
from tests.support.chats import chat_input
from tests.support.memory_gateway import MemoryGateway


def test_the_schema_of_required_calls_keeps_each_tools_references():
    def tool(name, kind):
        parameters = {"properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": {"type": kind}}}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    tools = [tool("a", "integer"), tool("b", "string")]
    grammar = forced_call_grammar(
        chat_input(messages=[{"role": "user"}], tools=tools, tool_choice="required")
    )
    is_valid = jsonschema.Draft202012Validator(json.loads(grammar["json"])).is_valid
    assert is_valid([{"name": "a", "arguments": {"x": 1}}, {"name": "b", "arguments": {"x": "1"}}])
    assert not is_valid([{"name": "b", "arguments": {"x": 1}}])
    assert not is_valid([])


@pytest.mark.parametrize(
    ("tool_choice", "text"),
    [
        ({"type": "function", "function": {"name": "find"}}, '{"city": "Rome"}'),
        ("required", '[{"name": "find", "arguments": {"city": "Rome"}}]'),
    ],
)
def test_a_model_with_no_known_syntax_is_forced_in_plain_json(stack, toy, ids, tool_choice, text):
    gateway = stack.enter_context(MemoryGateway(toy, reply_format="none"))
    (engine,) = gateway.engines
    engine.script = [*ids(text), toy.eos_id]
    body = {"messages": [{"role": "user", "content": "up"}], "tools": TOOLS}
    reply = gateway.http.post("/v1/chat/completions", json=body | {"tool_choice": tool_choice})
    (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "find", "arguments": '{"city": "Rome"}'}
    assert "city" in engine.last.sampling.structured_outputs["json"]
