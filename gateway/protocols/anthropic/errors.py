"""Anthropic's error shape, with its types and the words by which its clients know an overflow."""

from __future__ import annotations

from typing import Any

from gateway.errors import OVERFLOW, ApiError, PromptTooLongError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_OWN_WORDS = {
    "response_format": "output_config.format",
    "strict tools, allowed_tools and": "strict tools and",
    "has no function named": "has no tool named",
}
"""For the errors that all chat protocols share, which speak of OpenAI's fields."""


def error_shape(error: ApiError) -> dict[str, Any]:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    body: dict[str, Any] = {"type": _TYPES.get(error.status, usual), "message": _message(error)}
    if error.code.startswith("thread_"):  # The SDK then sends the whole history again.
        body["details"] = {"error_code": error.code}
    return {"type": "error", "error": body}


def _message(error: ApiError) -> str:
    if isinstance(error, PromptTooLongError):
        # A prompt that just fills the context leaves the output no room.
        most = min(error.context_length, error.tokens - 1)
        return f"prompt is too long: {error.tokens} tokens > {most} maximum"
    if error.code in (OVERFLOW, "too_many_values"):  # A long history also has many values.
        return f"prompt is too long: {error.message}"
    message = error.message
    for theirs, ours in _OWN_WORDS.items():
        message = message.replace(theirs, ours)
    return message
