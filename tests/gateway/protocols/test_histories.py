"""The shapes in which clients send a history, and the neutral messages that they become."""

import pytest

from gateway.chat.messages import Message, Reasoning, Text, ToolCall, ToolResult
from tests.support.chats import chat_input

SIX = {"type": "text", "text": "Six."}


def decoded(**message):
    return chat_input(messages=[{"role": "assistant"} | message]).messages[0]


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, SIX]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, SIX]},
        {"content": [{"type": "redacted_thinking", "data": "x"}, {"type": "reasoning", "text": "Hm."}, "Six."]},
        {"content": [{"type": "output_text", "text": "Six."}], "thinking": "Hm."},
        {"content": "Six.", "thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]},
        {"content": "Six.", "reasoning_details": [{"text": "H"}, {"data": "x"}, {"summary": "m."}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, SIX], "reasoning": "Hm.", "thinking": 5},
    ],
)  # fmt: skip
def test_a_thought_counts_once_wherever_it_is(message):
    assert decoded(**message).parts == (Reasoning("Hm."), Text("Six."))


def test_a_thought_outside_a_reply_is_text():
    content = [{"type": "thinking", "thinking": "Hm."}, SIX]
    assert decoded(role="user", content=content).parts == (Text("Hm.\nSix."),)


def test_empty_content_is_not_null_content():
    assert (decoded(content="").parts, decoded(content=None).parts) == ((Text(""),), ())


@pytest.mark.parametrize(
    ("sent", "kept"), [(None, "{}"), ([1], "[1]"), (7, "7"), ('{"a', '{"a'), ({"a": 1}, {"a": 1})]
)
def test_arguments_of_any_shape(sent, kept):
    function = {"name": "f", "arguments": sent}
    assert decoded(tool_calls=[{"function": function}]).parts == (ToolCall(None, "f", kept),)
    assert decoded(function_call=function).parts == (ToolCall(None, "f", kept),)


@pytest.mark.parametrize("role", ["function", "tool"])
def test_a_result_without_an_id(role):
    assert decoded(role=role, name="f", content="6") == Message("tool", (ToolResult("", "6"),), "f")
