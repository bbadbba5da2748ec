"""Errors in this API's words: as a reply of their own, and inside a response that failed."""

from __future__ import annotations

from typing import Any

from gateway.errors import OVERFLOW, ApiError
from gateway.protocols.common import error_body

_FIELD_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
}
"""The layers below name fields as chat completions do."""


def error_shape(error: ApiError) -> dict[str, Any]:
    body = error_body(error)
    # An error about a field that the client did send under such a name starts with that name.
    if error.param in _FIELD_NAMES and not error.message.startswith(f"{error.param}: "):
        body["error"]["param"] = _FIELD_NAMES[error.param]
    body["error"]["message"] = error.message.replace(" response_format ", " text.format ")
    if is_overflow(error):
        body["error"]["code"] = OVERFLOW
    return body


def is_overflow(error: ApiError) -> bool:
    """Whether agents should shorten their history. A long one also has many JSON values."""
    return error.code in (OVERFLOW, "too_many_values")


def failure_of(error: ApiError) -> dict[str, str]:
    """A response's `error`. Clients know only a few codes, and decide by them whether to retry."""
    if is_overflow(error):
        code = OVERFLOW
    elif error.status == 429:
        code = "rate_limit_exceeded"
    else:
        code = "invalid_prompt" if error.status == 400 else "server_error"
    return {"code": code, "message": error.message}
