"""Calls `/v1/messages`, and checks every reply against the anthropic SDK's own types."""

import re

import anthropic
import httpx2
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from schemas.anthropic import MessageReply
from tests.support.sse import read_events

PATH = "/v1/messages"
END_OF_TURN = 3
HI = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
CHAT_WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Looks outside.", "parameters": CITY},
}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>'

_EVENT = TypeAdapter(RawMessageStreamEvent)
_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )*content_block_stop )*"
    r"message_delta message_stop "
)


def request(**fields):
    return {"model": "toy", "max_tokens": 200, "messages": HI} | fields


def post(gateway, path=PATH, **fields):
    return gateway.http.post(path, json=request(**fields))


def collected(response):
    assert response.status_code == 200, response.text
    Message.model_validate(response.json())
    MessageReply.model_validate(response.json())
    return response.json()


def events_of(response):
    """The data of each event, whose `event:` line must name its type."""
    assert response.status_code == 200, response.text
    events = list(read_events(response))
    assert all(event["event"] == event["data"]["type"] for event in events)
    for data in (event["data"] for event in events):
        if data["type"] == "error":
            ErrorResponse.model_validate(data)
        elif data["type"] != "ping":
            _EVENT.validate_python(data)
    return [event["data"] for event in events]


def folded(response):
    """The message that a whole stream spells. A call's input is left as text."""
    events = [event for event in events_of(response) if event["type"] != "ping"]
    assert _ORDER.fullmatch("".join(f"{event['type']} " for event in events))
    message, content = events[0]["message"], []
    for event in events[1:-2]:
        if event["type"] == "content_block_start":
            block = event["content_block"]
            content.append(block | {"input": ""} if "input" in block else block)
        elif event["type"] == "content_block_delta":
            (_, (name, text)) = event["delta"].items()
            content[-1]["input" if name == "partial_json" else name] += text
        assert event["index"] == len(content) - 1
    return message | events[-2]["delta"] | {"content": content, "usage": events[-2]["usage"]}


def reply(gateway, stream, path=PATH, **fields):
    response = post(gateway, path, stream=stream, **fields)
    return folded(response) if stream else collected(response)


def error_of(response, status=400, kind="invalid_request_error"):
    """The message of an error in Anthropic's shape."""
    assert response.status_code == status, response.text
    body = response.json()
    assert (body["type"], body["error"]["type"]) == ("error", kind)
    assert response.headers["request-id"]
    return body["error"]["message"]


def sdk_of(gateway, base_url="http://localhost", **options):
    """The anthropic SDK, as a client of a `MemoryGateway`."""

    def send(sent):
        headers = dict(sent.headers)
        got = gateway.http.request(sent.method, str(sent.url), content=sent.read(), headers=headers)
        return httpx2.Response(got.status_code, headers=dict(got.headers), content=got.content)

    http = httpx2.Client(transport=httpx2.MockTransport(send), trust_env=False)
    options = {"api_key": "none", "max_retries": 0} | options
    return anthropic.Anthropic(base_url=base_url, http_client=http, **options)
