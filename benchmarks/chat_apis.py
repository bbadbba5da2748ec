"""One chat on each of the three chat APIs, at their defaults. `interfaces` and `routes` send these.

The stand-in repeats the prompt, and not every API can ignore an EOS. So each first message is
longer than the reply.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import uvloop

from benchmarks.load import run_all
from benchmarks.texts import text
from harness.servers import MODEL
from harness.tools import TOOLS

CALL = '<tool_call>\n{"name": "find", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
_TOOL = TOOLS[0]["function"]
_FAILED = re.compile(rb"event: (?:error|response\.failed)")


@dataclass
class Api:
    path: str
    messages_field: str
    limit_field: str
    tool: dict
    follow: Callable[[str], dict] | None = None
    """The fields by which a request goes on from a stored reply."""
    store: dict | None = None
    """The fields that ask for a reply to be stored, if it is not by default."""

    def body(self, messages, tokens, **more):
        return {"model": MODEL, self.messages_field: messages, self.limit_field: tokens, **more}


APIS = {
    "chat": Api("/v1/chat/completions", "messages", "max_tokens", TOOLS[0]),
    "responses": Api(
        "/v1/responses",
        "input",
        "max_output_tokens",
        {"type": "function", **_TOOL},
        follow=lambda reply_id: {"previous_response_id": reply_id},
    ),
    "messages": Api(
        "/v1/messages",
        "messages",
        "max_tokens",
        {"name": "find", "description": _TOOL["description"], "input_schema": _TOOL["parameters"]},
        follow=lambda reply_id: {"thread": {"type": "continue", "previous_message_id": reply_id}},
        store={"thread": {"type": "create"}},
    ),
}


@dataclass
class Shape:
    name: str
    tokens_in: int
    tokens_out: int
    requests: int = 128
    concurrency: int = 128
    has_tools: bool = False
    is_chained: bool = False
    """A second turn. Only tokenwire is asked to store the first, so others get both again."""

    def first_message(self):
        content = text(self.tokens_in)
        if self.has_tools:
            content = content[:200] + CALL + content[200:]
        return {"role": "user", "content": content}


SHAPES = [
    Shape("APIs, streamed: 200 in, 128 out", 200, 128),
    Shape("APIs, long reply: 800 in, 512 out", 800, 512),
    Shape("APIs, tools: 200 in, 128 out", 200, 128, has_tools=True),
    Shape("APIs, short: 20 in, 1 out", 20, 1, requests=512, concurrency=32),
    Shape("APIs, chained: 4k before, 128 out", 4000, 128, 32, 32, is_chained=True),
]


def send(stack, api, shape, bodies):
    replies = uvloop.run(run_all(stack.front.port, api.path, bodies, shape.concurrency))
    for reply in replies:
        if failed := _FAILED.search(reply.body):
            raise RuntimeError(f"{api.path} failed: {reply.body[failed.start() :][:2000]}")
    return replies


def second_turns(stack, api, shape, firsts, is_ours):
    """Sends the first turns, and gives the messages and further fields of each second one."""
    is_stored = is_ours and api.follow
    more = api.store if is_stored and api.store else {}
    replies = send(stack, api, shape, [api.body([first], 16, **more) for first in firsts])
    for first, reply in zip(firsts, replies, strict=True):
        asked = {"role": "user", "content": text(20)}
        if is_stored:
            yield [asked], api.follow(json.loads(reply.body)["id"])
        else:
            yield [first, {"role": "assistant", "content": text(16)}, asked], {}


def measure(stack, api, shape, is_ours=True):
    """CPU ms and events for a request."""
    firsts = [shape.first_message() for _ in range(shape.requests)]
    if shape.is_chained:
        turns = second_turns(stack, api, shape, firsts, is_ours)
    else:
        turns = (([first], {"tools": [api.tool]} if shape.has_tools else {}) for first in firsts)
    bodies = [api.body(said, shape.tokens_out, stream=True, **more) for said, more in turns]
    before = stack.cpu_of()
    replies = send(stack, api, shape, bodies)
    cpu = stack.cpu_of() - before
    events = sum(reply.body.count(b"data: {") for reply in replies)
    return cpu / shape.requests * 1000, events / shape.requests
