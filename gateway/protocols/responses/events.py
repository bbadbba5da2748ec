"""The bytes of a stream's events, and the stream that stands for an overflow's error."""

from __future__ import annotations

from typing import Any

from gateway.engines.base import Sampling
from gateway.errors import ApiError
from gateway.protocols.responses.envelope import Envelope, Json
from gateway.protocols.responses.errors import is_overflow
from gateway.protocols.responses.ids import new_response_id
from gateway.protocols.responses.output import Event
from gateway.serving.json_text import to_json
from schemas.responses import ResponsesRequest

DONE = b"data: [DONE]\n\n"
"""The Open Responses specification requires it, and OpenAI's clients take it."""


def encode_event(event: Event, number: Any) -> bytes:
    kind = f"response.{event[0]}"
    data = to_json({"type": kind, "sequence_number": number} | event[1])
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


def overflow_events(body: ResponsesRequest, error: ApiError) -> bytes:
    """The whole stream for an input that does not fit. Codex compacts on this, and not on a 400."""
    if not is_overflow(error) or not body.stream or body.background:
        return b""
    body = body.model_copy(update={"instructions": None, "tools": []})  # They may be huge.
    envelope = Envelope(body, new_response_id(), body.model or "", Sampling(max_tokens=0))
    events: list[bytes] = []
    for name, status in ("created", "in_progress"), ("in_progress",) * 2, ("failed",) * 2:
        response: Json = envelope.json(status, {}, error, is_stored=False) | {"output": []}
        events.append(encode_event((name, {"response": response}), len(events)))
    return b"".join(events) + DONE
