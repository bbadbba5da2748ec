"""Chats with a structural tag, which the real default model must answer on any engine."""

import json

from tests.support.sse import generate

_PARAMETERS = {"properties": {"is_blue": {"type": "boolean"}}, "required": ["is_blue"]}
_PARAMETERS |= {"additionalProperties": False}
_TOOLS = [
    {"type": "function", "function": {"name": "sky", "parameters": _PARAMETERS, "strict": True}},
    {"type": "function", "function": {"name": "ping"}},
]
_ONLY_PING = {"mode": "required", "tools": [{"type": "function", "function": {"name": "ping"}}]}


def check_structural_tags(server):
    def ask(**fields):
        body = {"messages": [{"role": "user", "content": "Is the sky blue?"}], "tools": _TOOLS}
        body |= {"temperature": 0, "max_tokens": 48, "parallel_tool_calls": False}
        response = server.http.post("/v1/chat/completions", json=body | fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]

    forced = ask(tool_choice={"type": "allowed_tools", "allowed_tools": _ONLY_PING})
    (call,) = forced["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("ping", {})
    assert forced["finish_reason"] == "tool_calls"

    short = {"properties": {"why": {"type": "string", "minLength": 2, "maxLength": 6}}}
    tools = [
        {
            "type": "function",
            "function": {
                "name": "f",
                "parameters": short | {"required": ["why"], "additionalProperties": False},
            },
        }
    ]
    (call,) = ask(tools=tools, tool_choice="required")["message"]["tool_calls"]
    assert 2 <= len(json.loads(call["function"]["arguments"])["why"]) <= 6

    schema = {"name": "word", "schema": {"enum": ["yes", "no"]}}
    either = ask(response_format={"type": "json_schema", "json_schema": schema})["message"]
    assert either.get("tool_calls") or json.loads(either["content"]) in ("yes", "no")

    # A stop id that is not the model's EOS ends free text, and a grammar that is complete.
    stop = {"stop_token_ids": [500], "allowed_token_ids": [500], "max_tokens": 2}
    assert ask(**stop)["stop_reason"] == 500
    tag = {"type": "structural_tag", "format": {"type": "token", "token": 4}}
    body = {
        "prompt": "Hi",
        "max_tokens": 3,
        "structured_outputs": {"structural_tag": json.dumps(tag)},
    }
    assert generate(server, **body, stop_token_ids=[500], allowed_token_ids=[4, 500]).ids == [
        4,
        500,
    ]
