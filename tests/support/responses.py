"""Reading replies of `/v1/responses`, with every check that holds for all of them."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from schemas.responses_reply import Response as DescribedResponse

DONE = b"data: [DONE]\n\n"
_EVENT = TypeAdapter(ResponseStreamEvent)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def checked(response):
    """A response object that fits the SDK's type, and our own description."""
    Response.model_validate(response, strict=True)
    DescribedResponse.model_validate(response)
    return response


def events_of(data):
    """The events of a stream, each named twice alike and numbered in order."""
    events = []
    for block in bytes(data).removesuffix(DONE).decode().split("\n\n")[:-1]:
        name, event = block.split("\n")
        events.append(event := json.loads(event.removeprefix("data: ")))
        assert name == f"event: {event['type']}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def checked_events(data):
    """A whole stream, which fits the SDK's types and adds up to the response in its last event."""
    assert data.endswith(DONE)
    events = events_of(data)
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert [event for event in events if event["type"] in _LAST_EVENTS] == events[-1:]
    output, texts = checked(events[-1]["response"])["output"], []
    for event in events:
        _EVENT.validate_python(event, strict=True)
        if event["type"] == "response.output_item.added":
            texts.append("")
        if "output_index" in event:
            assert event["output_index"] == len(texts) - 1
            item = output[event["output_index"]]
            assert (event.get("item_id") or event["item"]["id"]) == item["id"]
        if event["type"].endswith(".delta"):
            texts[-1] += event["delta"]
        elif event["type"] == "response.output_item.done":
            assert event["item"] == item
    assert texts == list(map(text_of, output))
    return events


def text_of(item):
    if item["type"] in ("message", "reasoning"):
        (part,) = item["content"] or item["summary"]
        return part["text"]
    return item["arguments"] if item["type"] == "function_call" else item.get("input", "")


def respond(gateway, path="/v1/responses", **body):
    """The response object, whether or not `body` asks for a stream."""
    reply = gateway.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    if body.get("stream"):
        return checked_events(reply.content)[-1]["response"]
    return checked(reply.json())
