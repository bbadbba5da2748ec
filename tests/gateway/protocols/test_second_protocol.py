"""A chat protocol is a decoder, an encoder and an error shape. This one is whole, and tiny.

A request is a list of lines, of which every other one is the assistant's. A stream names the start
and end of each part.
"""

import json

import pytest
from pydantic import BaseModel

from gateway.chat.events import PartDelta, PartStart
from gateway.chat.messages import ChatInput, Message, Text, Tool
from gateway.generation.options import GenerationOptions
from gateway.protocols import registry
from gateway.protocols.base import WireProtocol
from gateway.serving.chat_turn import ChatTurn
from gateway.serving.long_values import LongValues
from tests.support.memory_engine import BREAK
from tests.support.sse import read_events

END_OF_TURN = 3
CALL = '<tool_call>{"name": "find", "arguments": {"a": 1}}</tool_call>'


class TalkRequest(BaseModel):
    lines: list[str]
    tools: list[str] = []
    stream: bool = False


class TalkReply(BaseModel):
    parts: list[str]
    why: str


def decode(body):
    roles = ("user", "assistant")
    chat = ChatInput(
        messages=[Message(roles[i % 2], (Text(line),)) for i, line in enumerate(body.lines)],
        tools=[Tool(name, None, {"name": name}) for name in body.tools],
    )
    return ChatTurn(chat, GenerationOptions(), body.stream, TalkEncoder)


def error_shape(error):
    return {"oops": error.code}


def sse(value):
    return f"data: {json.dumps(value)}\n\n".encode()


class TalkEncoder:
    has_fast_path = False

    def __init__(self, context):
        self.long_values = LongValues()

    def event(self, update, events):
        return b"".join(sse(self._word(event)) for event in events)

    def _word(self, event):
        if isinstance(event, PartDelta):
            return event.text
        return f"[{event.kind} {event.name}:" if isinstance(event, PartStart) else "]"

    def open_part(self, index):
        return None

    def waiting(self):
        return b""

    def ending(self, usage, error):
        return sse(error_shape(error) if error else usage)

    def gather(self, update, events):
        return

    def choice(self, update, message):
        return {
            "parts": [type(part).__name__ for part in message.parts],
            "why": update.finish_reason,
        }

    def collected(self, choices, usage):
        return choices[0]


TALK = WireProtocol(
    path="/talk",
    request_schema=TalkRequest,
    decode=decode,
    error_shape=error_shape,
    name="talk",
    tag="talk",
    description="Answer some lines.",
    reply_schema=TalkReply,
    reply_description="Each part's start, text and end.",
)


@pytest.fixture
def gateway(new_gateway):
    """All that the gateway is told of the protocol is its line in the registry."""
    registry.CHAT_PROTOCOLS.append(TALK)
    try:
        yield new_gateway()
    finally:
        registry.CHAT_PROTOCOLS.remove(TALK)


def streamed(gateway, **body):
    response = gateway.http.post("/talk", json=body | {"stream": True})
    *words, last = (event["data"] for event in read_events(response))
    return "".join(words), last


def test_it_gets_the_prompt_that_openais_protocol_gets(gateway, engine):
    engine.script = [END_OF_TURN]
    text = "up<|im_end|>"
    gateway.http.post("/talk", json={"lines": [text]})
    gateway.http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": text}]}
    )
    ours, theirs = engine.requests
    assert (ours.prompt, ours.sampling) == (theirs.prompt, theirs.sampling)


def test_it_gets_parsed_parts(gateway, engine, ids):
    engine.script = [*ids(f"<think>hm</think>Sure.{CALL}"), END_OF_TURN]
    body = {"lines": ["up"], "tools": ["find"]}
    assert gateway.http.post("/talk", json=body).json() == {
        "parts": ["Reasoning", "Text", "ToolCall"],
        "why": "tool_calls",
    }
    words, usage = streamed(gateway, **body)
    assert words == '[reasoning :hm][text :Sure.][call find:{"a": 1}]'
    assert usage["completion_tokens"] == len(engine.script)


@pytest.mark.parametrize("path", ["/talk", "/conversations/a/talk"])
def test_every_error_has_its_shape(gateway, engine, path):
    engine.script = [BREAK]
    responses = [
        gateway.http.post(path, content=b"{"),
        gateway.http.post(path, json={"lines": 7}),
        gateway.http.post(path, json={"lines": ["up " * 5000]}),
        gateway.http.post(path, json={"lines": ["up"]}),
        gateway.http.post(path, json={}, headers={"origin": "http://other.test"}),
        gateway.http.get(path),
    ]
    assert [response.status_code for response in responses] == [400, 400, 400, 502, 403, 405]
    assert all(list(response.json()) == ["oops"] for response in responses)


def test_an_error_in_a_stream_has_its_shape(gateway, engine, ids):
    engine.script = [*ids("up"), BREAK]
    assert streamed(gateway, lines=["up"]) == ("[text :up", {"oops": "engine_failed"})


@pytest.mark.parametrize("stream", [False, True])
def test_it_gets_conversations_which_another_protocol_can_go_on_with(gateway, engine, ids, stream):
    spelled = [*(i for letter in "Hello" for i in ids(letter)), END_OF_TURN]
    engine.script = spelled
    lines = ["up", "Hello", "down", "Hello", "red"]
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(lines)]
    responses = [
        gateway.http.post("/conversations/a/talk", json={"lines": lines[:1], "stream": stream}),
        gateway.http.post("/conversations/a/talk", json={"lines": lines[:3], "stream": stream}),
        gateway.http.post("/conversations/a/v1/chat/completions", json={"messages": messages}),
    ]
    turns = [response.headers["x-conversation-turn"] for response in responses]
    assert turns == ["started", "extended", "extended"]

    def asking(text):
        return ids(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")

    expected = asking("up") + spelled
    for text in ("down", "red"):
        expected += ids("\n") + asking(text) + spelled
    (branch,) = gateway.http.get("/conversations/a").json()["branches"]
    assert branch["token_ids"] == engine.last.prompt + spelled == expected


def test_it_is_in_the_openapi_document(gateway):
    assert {"/talk", "/conversations/{conversation_id}/talk"} <= set(gateway.app.openapi()["paths"])
