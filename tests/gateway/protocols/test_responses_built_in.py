"""The tools of `/v1/responses` that OpenAI defines and the client runs."""

import json

import pytest

from tests.support.responses import checked_events, events_of, respond

PATH = "/v1/responses"
END_OF_TURN = 3
USER = {"role": "user", "content": "Hello"}
SHELL = {"type": "shell", "environment": {"type": "local"}}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds red."}
TOOLS = [SHELL, {"type": "local_shell"}, {"type": "apply_patch"}, SEARCH]
UPDATE = {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b\n"}
DELETE = {"type": "delete_file", "path": "a"}
CALLS = [
    ("shell", {"commands": ["ls"], "why": "a"}, {"action": {"commands": ["ls"]}}),
    (
        "local_shell",
        {"command": ["ls"], "timeout_ms": None},
        {"action": {"type": "exec", "command": ["ls"], "env": {}}},
    ),
    ("apply_patch", UPDATE, {"operation": UPDATE}),
    ("apply_patch", DELETE | {"diff": ""}, {"operation": DELETE}),
    ("tool_search", {"query": "a"}, {"execution": "client", "arguments": {"query": "a"}}),
]


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("name", "arguments", "fields"), CALLS)
def test_a_call_is_its_own_item_and_comes_back_exactly(
    new_gateway, ids, stream, name, arguments, fields
):
    gateway, path = new_gateway(), "/conversations/a" + PATH
    (engine,) = gateway.engines
    engine.script = [*ids(call(name, arguments)), END_OF_TURN]
    response = respond(gateway, path, input=[USER], tools=TOOLS, stream=stream)
    (item,) = response["output"]
    usual = {"id": item["id"], "call_id": item["call_id"], "status": "completed"}
    assert item == {"type": f"{name}_call"} | usual | fields
    assert response["tools"] == TOOLS
    so_far = engine.last.prompt + engine.script

    result = {"type": "function_call_output", "call_id": item["call_id"], "output": "1"}
    for url, body in (
        (path, {"input": [USER, item, result]}),
        (path, {"input": [USER, {"id": item["id"]}, result]}),
        (PATH, {"input": [result], "previous_response_id": response["id"]}),
    ):
        respond(gateway, url, tools=TOOLS, **body)
        assert engine.last.prompt[: len(so_far)] == so_far


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("shell", {"commands": "ls"}), ("apply_patch", {"type": "create_file", "path": "a"})],
)
def test_a_call_that_cannot_be_run_is_a_functions(gateway, engine, ids, stream, name, arguments):
    engine.script = [*ids(call(name, arguments)), END_OF_TURN]
    (item,) = respond(gateway, input=[USER], tools=TOOLS, stream=stream)["output"]
    assert (item["type"], item["name"]) == ("function_call", name)
    assert json.loads(item["arguments"]) == arguments


def test_nothing_of_a_call_is_sent_until_it_ends(new_gateway, ids):
    gateway = new_gateway()
    start = '<tool_call>\n{"name": "shell", "arguments": {"commands": ["rm -r /'
    gateway.engines[0].script = [*ids(start), 50.0, END_OF_TURN]
    reply = gateway.start(PATH, {"input": [USER], "tools": TOOLS, "stream": True})
    gateway.pass_time(1)
    gateway.pass_time(20)
    assert [event["response"]["output"] for event in events_of(reply.body)] == [[]] * 3
    gateway.pass_time(40)
    (item,) = checked_events(reply.finish().content)[-1]["response"]["output"]
    assert (item["type"], item["status"]) == ("function_call", "incomplete")


def test_only_those_that_the_client_runs_are_offered(gateway, engine, toy):
    engine.script = [END_OF_TURN]
    hosted = [{"type": "tool_search"}, SHELL | {"environment": {"type": "container_auto"}}]
    reply = gateway.http.post(PATH, json={"input": [USER], "tools": hosted})
    assert reply.headers["x-ignored-fields"] == "tools[type=tool_search], tools[type=shell]"
    assert "shell" not in toy.decode(engine.last.prompt)

    respond(gateway, input=[USER], tools=TOOLS, tool_choice={"type": "apply_patch"})
    assert "Finds red." in toy.decode(engine.last.prompt)
    grammar = str(engine.last.sampling.structured_outputs)
    assert "apply_patch" in grammar and "shell" not in grammar


def test_the_model_hears_that_a_patch_failed(gateway, engine, toy):
    engine.script = [END_OF_TURN]
    patch = {"type": "apply_patch_call", "call_id": "a", "operation": DELETE}
    result = {"type": "apply_patch_call_output", "call_id": "a", "status": "failed", "output": "a"}
    respond(gateway, input=[USER, patch, result], tools=TOOLS)
    assert "failed" in toy.decode(engine.last.prompt)
