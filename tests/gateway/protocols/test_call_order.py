"""Results of parallel calls reach the template in their calls' order."""

import pytest

from gateway.chat.messages import Message, Text, ToolCall, ToolResult
from gateway.protocols.histories import in_call_order
from tests.support.anthropic_api import CALL, END_OF_TURN, HI, WEATHER, reply


def spelled(words):
    """`AB` is a reply with two calls, `a1` a result for A, `.` an answer and `?` a user."""

    def message(word):
        if word.isupper():
            return Message("assistant", tuple(ToolCall(i.lower(), "up", "{}") for i in word))
        if word in ".?":
            return Message("assistant" if word == "." else "user", (Text(word),))
        return Message("tool", (ToolResult(word[0], word),))

    return list(map(message, words.split()))


@pytest.mark.parametrize(
    ("sent", "ordered"),
    [
        ("ABC c a b", "ABC a b c"),
        ("A B b a", "A B a b"),
        ("AB b ? a", "AB a ? b"),
        ("AB b x a", "AB a x b"),
        ("AB b a BA a b", "AB a b BA b a"),
        ("ABA a1 a2 b", "ABA a1 b a2"),
        ("AB b . a", "AB b . a"),
        ("ABC c . b a", "ABC c . a b"),
        ("? b a", "? b a"),
    ],
)
def test_only_results_trade_places(sent, ordered):
    assert in_call_order(spelled(sent)) == spelled(ordered)
    first, *rest = spelled(sent)
    assert in_call_order(rest, [first]) == spelled(ordered)[1:]


@pytest.mark.parametrize("is_thread", [False, True])
def test_messages_gives_the_prompt_of_results_in_order(gateway, engine, ids, is_thread):
    engine.script = [*ids(CALL + CALL), END_OF_TURN]
    first = reply(gateway, False, tools=[WEATHER], thread={"type": "create"})
    results = [
        {"type": "tool_result", "tool_use_id": call["id"], "content": text}
        for call, text in zip(first["content"], ("up", "down"), strict=True)
    ]
    thread = {"type": "continue", "previous_message_id": first["id"]} if is_thread else None
    before = [] if is_thread else [*HI, {"role": "assistant", "content": first["content"]}]
    for content in (results, results[::-1]):
        messages = [*before, {"role": "user", "content": content}]
        reply(gateway, False, tools=[WEATHER], thread=thread, messages=messages)
    assert engine.requests[-1].prompt == engine.requests[-2].prompt
