"""What `/v1/responses` makes of a request: its prompt, its sampling and its refusals."""

import json
import re

import pytest
from msgspec.structs import replace

from gateway.chat.messages import NamedTool, Reasoning, Text, ToolCall, grammar_while_thinking
from gateway.protocols.encoded_reasoning import encode_reasoning
from gateway.protocols.responses.errors import error_shape
from gateway.protocols.responses.request import decode
from gateway.serving.keeping import Recalled
from schemas.responses import ResponsesRequest
from tests.support.chats import chat_input
from tests.support.responses import respond
from tests.support.sse import refusal

PATH = "/v1/responses"
END_OF_TURN = 3
USER = {"role": "user", "content": "Hello"}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
ADD = {"type": "function"} | FUNCTION
GRAMMAR = {"syntax": "lark", "definition": "start: WORD"}
RUN = {"type": "custom", "name": "run", "format": {"type": "grammar"} | GRAMMAR}
MATH = {"type": "namespace", "name": "math", "description": "Sums.", "tools": [ADD, RUN]}
SEARCH = {"type": "web_search"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def chat_of(**body):
    recall = decode(ResponsesRequest.model_validate({"input": "Hello"} | body))
    return recall.then(Recalled(has_store=True)).chat


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def reply(text):
    return {"role": "assistant", "content": text}


def ignored(gateway, engine, **body):
    engine.script = [END_OF_TURN]
    answer = gateway.http.post(PATH, json={"input": "Hello"} | body)
    assert answer.status_code == 200, answer.text
    return answer.headers.get("x-ignored-fields")


def test_items_are_the_same_chat_as_messages():
    add = {"name": "add", "arguments": '{"a": 1}'}
    run = {"name": "run", "input": "ls"}
    items = [
        {"role": "user", "content": parts("input_text", "one", "two")},
        {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "Hm.")},
        {"type": "message", "role": "assistant", "content": parts("output_text", "Sure.")},
        {"type": "function_call", "call_id": "a"} | add,
        {"type": "custom_tool_call", "call_id": "b"} | run,
        {"type": "function_call_output", "call_id": "a", "output": parts("input_text", "1")},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "2"},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"role": "developer", "content": "Go on."},
        *map(reply, ("up", "down")),
    ]
    calls = [{"id": "a", "function": add}, {"id": "b", "type": "custom", "custom": run}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": parts("text", "one", "two")},
        reply("Sure.") | {"reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "1"},
        {"role": "tool", "tool_call_id": "b", "content": "2"},
        *items[-3:],
    ]
    custom = {"name": "run", "format": {"type": "grammar", "grammar": GRAMMAR}}
    tools = [{"type": "function", "function": FUNCTION}, {"type": "custom", "custom": custom}]
    as_chat = chat_input(messages=messages, tools=tools, reasoning_effort="low")
    assert chat_of(
        input=items,
        instructions="Be brief.",
        tools=[ADD | {"strict": False}, RUN],
        reasoning={"effort": "low"},
    ) == replace(as_chat, pins_system_messages=True)


@pytest.mark.parametrize(
    "forms",
    [
        {"content": parts("reasoning_text", "a\n\n철")},
        {"summary": parts("summary_text", "a", "철")},
        {"encrypted_content": encode_reasoning("a\n\n철")},
        {"encrypted_content": encode_reasoning("a\n\n철"), "summary": parts("summary_text", "a")},
        {"content": parts("reasoning_text", "a\n\n철"), "summary": parts("summary_text", "a")},
        {"encrypted_content": "gAAAAB", "summary": parts("summary_text", "a\n\n철")},
        {"encrypted_content": "tw1.철", "summary": parts("summary_text", "a\n\n철")},
        {"encrypted_content": "tw1./w==", "summary": parts("summary_text", "a\n\n철")},
    ],
)
def test_reasoning_in_any_form(forms):
    chat = chat_of(input=[USER, {"type": "reasoning"} | forms, reply("b")])
    assert chat.messages[1].parts == (Reasoning("a\n\n철"), Text("b"))


def test_texts_around_a_call_stay_apart():
    call = {"type": "function_call", "name": "add", "namespace": "math"}
    _, message = chat_of(input=[USER, reply("a"), call, reply("b"), call, reply(" c")]).messages
    assert message.text == "a\nb c"
    assert message.tool_calls == [ToolCall(None, "math__add", "{}")] * 2


def test_results_reach_the_model_in_the_order_of_their_calls(gateway, engine, toy, ids):
    engine.script = [*ids(CALL * 2), END_OF_TURN]
    first = respond(gateway, input=[USER], tools=[ADD])
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": text}
        for call, text in zip(first["output"], ("red", "green"), strict=True)
    ][::-1]
    for body in (
        {"input": [USER, *first["output"], *results]},
        {"input": results, "previous_response_id": first["id"]},
    ):
        later = respond(gateway, tools=[ADD], **body)
        assert re.findall(">(red|green)<", toy.decode(engine.last.prompt)) == ["red", "green"]
    respond(
        gateway, input=[USER], previous_response_id=later["id"]
    )  # Rendered anew, for its tools.
    assert re.findall(">(red|green)<", toy.decode(engine.last.prompt)) == ["red", "green"]


def test_an_agents_message_is_a_users(gateway, engine):
    def sent(payload):
        hidden = {"type": "encrypted_content", "encrypted_content": payload}
        content = [*parts("input_text", "Task:"), hidden]
        return [{"type": "agent_message", "author": "a", "recipient": "b", "content": content}]

    assert chat_of(input=sent("Count.")) == chat_of(input="Task:\nCount.")
    assert chat_of(input=sent("gAAAAAB")) == chat_of(input="Task:")
    assert ignored(gateway, engine, input=sent("Count.")) is None
    assert ignored(gateway, engine, input=sent("gAAAAAB")) == "input[].content[].encrypted_content"


def test_the_items_of_two_responses_are_two_messages(gateway, engine, ids):
    engine.script = [*ids("<think>one</think>two"), END_OF_TURN]
    first, second = (respond(gateway, input="Hello")["output"] for _ in range(2))
    messages = chat_of(input=[USER, *first, *second]).messages[1:]
    assert [(message.reasoning, message.text) for message in messages] == [("one", "two")] * 2


def test_tools_from_namespaces_and_items():
    more = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [MATH, ADD | {"strict": True}],
    }
    tools = chat_of(input=[more, USER], tools=[ADD, SEARCH]).tools
    assert [(tool.name, tool.is_strict) for tool in tools] == [
        ("add", True),
        ("math__add", False),
        ("math__run", False),
    ]
    assert tools[1].definition["function"]["description"] == "Sums.\n\nAdds."


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


@pytest.mark.parametrize(
    ("choice", "mode", "names"),
    [
        ("none", "none", None),
        ("required", "required", None),
        ({"type": "function", "name": "add"}, NamedTool("add"), None),
        ({"type": "function", "name": "add", "namespace": "math"}, NamedTool("math__add"), None),
        ({"type": "custom", "name": "run"}, NamedTool("math__run"), None),
        (allowed("required", {"type": "function", "name": "add"}, SEARCH), "required", {"add"}),
        (
            allowed("auto", {"type": "namespace", "name": "math"}),
            "auto",
            {"math__add", "math__run"},
        ),
        (allowed("auto", SEARCH), "none", None),
    ],
)
def test_tool_choice(choice, mode, names):
    chat = chat_of(tools=[ADD, MATH, SEARCH], tool_choice=choice)
    assert (chat.tool_choice, chat.allowed_tools, len(chat.tools)) == (mode, names, 3)


def test_what_is_left_out_is_named(gateway, engine):
    assert ignored(gateway, engine, tools=[ADD], include=["reasoning.encrypted_content"]) is None
    items = [
        USER | {"mood": 1},
        {"type": "reasoning", "encrypted_content": "gAAAAB"},
        {"type": "mcp_list_tools", "tools": []},
        {"type": "image_generation_call", "id": "a", "result": "AAAA"},
    ]
    more = {"client_metadata": {}, "reasoning": {"context": "auto"}, "stream_options": {"a": 1}}
    assert set(ignored(gateway, engine, input=items, tools=[SEARCH], **more).split(", ")) == {
        "tools[type=web_search]",
        "input[].encrypted_content",
        "input[type=mcp_list_tools]",
        "input[type=image_generation_call].result",
        "input[].mood",
        "client_metadata",
        "reasoning.context",
        "stream_options.a",
    }


def test_the_model_sees_what_hosted_tools_did(gateway, engine, toy):
    items = [
        USER,
        {"type": "web_search_call", "id": "a", "status": "completed", "action": {"query": "red"}},
        {"type": "shell_call", "call_id": "b", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "b", "output": "green"},
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "sum"}},
        {"type": "tool_search_output", "call_id": "c", "tools": [ADD]},
    ]
    assert ignored(gateway, engine, input=items) is None
    prompt = toy.decode(engine.last.prompt)
    for shown in ('"web_search"', '"red"', '"ls"', ">green<", '"sum"', ">add<", '"Adds."'):
        assert shown in prompt


def test_sampling_fields_reach_the_engine(gateway, engine):
    values = {"temperature": 0.5, "top_k": 7, "seed": 3, "min_p": 0.25, "presence_penalty": 1.0}
    response = respond(gateway, input="Hello", max_output_tokens=2, metadata={"a": "b"}, **values)
    assert {name: getattr(engine.last.sampling, name) for name in values} == values
    assert (engine.last.sampling.max_tokens, response["metadata"]) == (2, {"a": "b"})


@pytest.mark.parametrize("schema", [None, {"type": "object", "required": ["city"]}])
def test_a_typed_answer_has_the_grammar_of_chat(gateway, engine, schema):
    given = {"name": "a", "schema": schema} if schema else {}
    kind = {"type": "json_schema" if schema else "json_object"}
    respond(gateway, input="Hello", max_output_tokens=1, text={"format": kind | given})
    shape = kind | ({"json_schema": given} if schema else {})
    body = {"messages": [USER], "max_tokens": 1, "response_format": shape}
    gateway.http.post("/v1/chat/completions", json=body)
    ours, of_chat = (request.sampling.structured_outputs for request in engine.requests)
    assert ours == of_chat is not None


def test_a_history_with_too_many_values_is_an_overflow(gateway):
    body = {"input": [USER | {"content": parts("input_text", "a") * 30_000}]}
    assert refusal(gateway.http.post(PATH, json=body)).code == "context_length_exceeded"


def test_an_error_from_below_has_this_apis_field_names():
    error = error_shape(grammar_while_thinking())["error"]
    assert error["param"] == "text.format"
    assert error["message"].startswith("A text.format or forced")


def test_counting(gateway, engine, sdk):
    body = {"model": "toy", "input": "Hello", "instructions": "Be brief.", "tools": [ADD]}
    respond(gateway, **body, max_output_tokens=1)
    assert sdk.responses.input_tokens.count(**body).input_tokens == len(engine.last.prompt)


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"input": []}, "input", "at least one"),
        ({"input": 1}, "input", "a string or a list"),
        ({"input": [1]}, "input[0]", "an item"),
        ({"input": [{"type": ["message"]}]}, "input[0].type", "string"),
        ({"input": [{"content": "a"}]}, "input[0].role", "required"),
        ({"input": [USER | {"content": [IMAGE]}]}, "input[0].content[0]", "a valid image"),
        (
            {"input": [{"type": "function_call_output", "output": [{"type": "input_file"}]}]},
            "input[0].output[0]",
            "files",
        ),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0]", "compaction"),
        ({"tools": [{"type": "function", "function": FUNCTION}]}, "tools[0].name", "required"),
        ({"tools": [MATH, ADD | {"name": "math__add"}]}, "tools", "both named"),
        ({"tools": [RUN | {"format": {"type": "grammar"}}]}, "tools[0].format", "syntax"),
        ({"tools": [SEARCH], "tool_choice": SEARCH}, "tool_choice", "hosted"),
        ({"tools": [SEARCH], "tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [SEARCH], "tool_choice": allowed("required", SEARCH)}, "tool_choice", "allows"),
        ({"tool_choice": {"type": "function", "name": "add"}}, "tool_choice", "none named 'add'"),
        ({"tool_choice": {"type": "function"}}, "tool_choice", "needs a name"),
        (
            {
                "tools": [MATH, MATH | {"name": "b"}],
                "tool_choice": {"type": "custom", "name": "run"},
            },
            "tool_choice",
            "Several",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema must"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater"),
        ({"metadata": {"a": "b" * 300_000}}, "metadata", "at most"),
        ({"input": [{"role": "user", "text": "Hello"}]}, "input[0]", "needs content"),
        ({"n": 2}, "n", "cannot honour"),
        ({"response_format": {"type": "json_object"}}, "response_format", "cannot honour"),
        ({"conversation": "conv_1"}, "conversation", "cannot honour"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "cannot honour"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "cannot honour"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm", "prewarm"),
    ],
)
def test_refusals_name_the_field_and_the_cause(gateway, engine, body, param, cause):
    error = refusal(gateway.http.post(PATH, json={"input": "Hello", "stream": True} | body))
    assert error.param == param
    assert cause in error.message
    assert not engine.requests


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kept", ["content", "encrypted_content", None])
def test_a_conversation_extends_its_ids(gateway, engine, ids, stream, kept):
    name = f"/conversations/responses-{stream}-{kept}"
    custom = json.dumps({"name": "math__run", "arguments": {"code": "ls"}})
    said = f"<think>one  two</think>Sure.{CALL}<tool_call>{custom}</tool_call>"
    engine.script = [*ids(said), END_OF_TURN]
    body = {"tools": [ADD, MATH], "stream": stream, "store": False}
    thought, *rest = respond(gateway, name + PATH, input="Hello", **body)["output"]
    so_far = engine.last.prompt + engine.script

    thoughts = [{"type": "reasoning", kept: thought[kept]}] if kept else []
    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "1"}
        for call in rest[1:]
    ]
    body["input"] = [USER, *thoughts, *rest, *results]
    answer = gateway.http.post(name + PATH, json=body)
    assert answer.headers["x-conversation-turn"] == "extended"
    assert engine.last.prompt[: len(so_far)] == so_far


@pytest.mark.parametrize("strict", [None, False])
@pytest.mark.parametrize("first", [0, 1])
def test_a_conversation_changes_protocol(gateway, engine, ids, strict, first):
    name, history = f"/conversations/changes-protocol-{strict}-{first}", [USER]
    tools = [{"type": "function", "function": FUNCTION | {"strict": strict}}]
    engine.script = [*ids("<think>one</think>two"), END_OF_TURN]
    for turn in range(3):
        if turn % 2 == first:
            body = {"tools": tools, "messages": history}
            gateway.http.post(name + "/v1/chat/completions", json=body)
        else:
            respond(gateway, name + PATH, input=history, tools=[ADD | {"strict": False}])
        history += [reply("two"), USER]
    for earlier, later in zip(engine.requests, engine.requests[1:], strict=False):
        so_far = earlier.prompt + engine.script
        assert later.prompt[: len(so_far)] == so_far
    assert len(engine.requests) == 3


def test_truncation_leaves_out_the_oldest_messages(gateway, engine, toy):
    def prompt_of(items):
        body = {"instructions": "Be brief.", "truncation": "auto", "max_output_tokens": 200}
        respond(gateway, input=items, **body)
        return toy.decode(engine.last.prompt)

    def step(number):
        call = {"type": "function_call", "call_id": f"c{number}", "name": f"step{number}"}
        result = {"type": "function_call_output", "call_id": f"c{number}"}
        return [call, result | {"output": f"result{number}" + " red" * 1000}]

    engine.script = [END_OF_TURN]
    old = [{"role": "user", "content": "old"}, *step(1), reply("done")]
    assert "old" in prompt_of([*old, USER, *step(2), *step(3)])
    prompt = prompt_of([*old, USER, *step(2), *step(3), *step(4), *step(5)])
    assert prompt == prompt_of([USER, *step(3), *step(4), *step(5)])
    assert "Be brief." in prompt

    long = {"input": [USER, *step(1) * 5], "truncation": "auto"}
    for path, body in (
        (PATH, long | {"truncation": "disabled"}),
        (PATH, long | {"input": " red" * 5000}),
        (PATH, long | {"input": [{"role": "system", "content": " red" * 5000}]}),
        ("/conversations/truncated" + PATH, long),
    ):
        assert refusal(gateway.http.post(path, json=body)).code == "context_length_exceeded"
