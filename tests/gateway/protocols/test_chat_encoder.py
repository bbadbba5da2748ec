"""OpenAI's chat encoder, given part events that today's parsers do not yet write."""

import json

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from gateway.chat.events import PartDelta, PartEnd, PartStart
from gateway.generation.job import Update
from gateway.protocols import openai_chat
from gateway.serving.encoding import ReplyContext
from schemas.openai import ChatRequest

STEPS = [
    [PartStart("text"), PartDelta("text", "Sure."), PartEnd("text"), PartStart("call", "a", "add")],
    [PartDelta("call", '{"x"')],
    [],
    [PartDelta("call", ": "), PartDelta("call", "1")],
    [
        PartDelta("call", "}"),
        PartEnd("call"),
        PartStart("call", "b", "sub"),
        PartDelta("call", "{"),
    ],
    [PartDelta("call", "}"), PartEnd("call")],
]


def test_arguments_may_come_in_several_steps(gateway):
    turn = openai_chat.decode(ChatRequest(messages=[{"role": "user", "content": "?"}], n=2))
    model = gateway.parts.models.default
    job = model.planner.plan(turn.options, [[5]])
    encoder = turn.make_encoder(ReplyContext(job, model.tokenizer, "toy", is_all_text=False))

    stream = b""
    for events in STEPS:
        for index in range(2):
            reason = "tool_calls" if events is STEPS[-1] else None
            stream += encoder.event(Update(index, [7], "", finish_reason=reason), events)
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in stream.split(b"\n\n")[:-1]]

    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk(**chunk))
    first, second = state.get_final_completion().choices
    for message in (first.message, second.message):
        calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls]
        assert (message.content, calls) == ("Sure.", [("a", "add", '{"x": 1}'), ("b", "sub", "{}")])
    assert chunks[4]["choices"][0]["delta"] == {
        "tool_calls": [{"index": 0, "function": {"arguments": '{"x"'}}]
    }
