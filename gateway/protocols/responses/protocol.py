"""The routes of OpenAI's Responses API that take a request.

On the way in, `request.py` makes a turn from `history.py`'s messages and `tools.py`'s functions.
On the way out, `encoder.py` makes `output.py`'s items, inside `envelope.py`'s response object.
"""

from __future__ import annotations

from gateway.protocols.base import Counting, WireProtocol
from gateway.protocols.openai_common import user_of
from gateway.protocols.responses.errors import error_shape
from gateway.protocols.responses.events import overflow_events
from gateway.protocols.responses.request import decode
from schemas.responses import ResponsesRequest
from schemas.responses_reply import InputTokenCount, Response

PROTOCOL = WireProtocol(
    path="/v1/responses",
    request_schema=ResponsesRequest,
    decode=decode,
    error_shape=error_shape,
    user_of=user_of,
    refusal_events=overflow_events,
    counting=Counting(
        path="/v1/responses/input_tokens",
        request_schema=ResponsesRequest,
        decode=decode,
        reply=lambda count: {"object": "response.input_tokens", "input_tokens": count},
        reply_schema=InputTokenCount,
    ),
    name="create_response",
    tag="openai",
    description="Answer a chat in OpenAI's Responses API, with tools, reasoning and typed output.",
    reply_schema=Response,
    reply_description="The response or, with `stream`, its numbered events.",
)
