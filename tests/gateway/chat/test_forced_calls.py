import json

import jsonschema

from gateway.chat.forced_calls import forced_call_grammar
from tests.support.chats import chat_input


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
