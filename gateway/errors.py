"""Every failure that a client or an operator is told about.

* ApiError: a reply to a client, in its protocol's error shape
  + BadRequestError
    - PromptTooLongError
  + EngineFailedError
  + UnavailableError
* StartupError: a message on the terminal, and a non-zero exit
"""

from __future__ import annotations

OVERFLOW = "context_length_exceeded"
"""The code of an error on which agents shorten their history."""


class ApiError(Exception):
    """A failure that a client is told of, with its HTTP status and a code for programs.

    `param` names the request's field that is at fault, if one is.
    """

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param


class BadRequestError(ApiError):
    """A 400: the request is at fault, and would fail again."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(400, code, message, param)


class PromptTooLongError(BadRequestError):
    """The prompt leaves the output no room. Agents shorten their history on this error.

    `tokens` is an estimate if the text was too long to encode.
    """

    def __init__(self, message: str, param: str | None, tokens: int, context_length: int) -> None:
        super().__init__(message, param, OVERFLOW)
        self.tokens = tokens
        self.context_length = context_length


class EngineFailedError(ApiError):
    """A 502: an engine failed, and the stream could not go on with another."""

    def __init__(self, message: str) -> None:
        super().__init__(502, "engine_failed", message)


class UnavailableError(ApiError):
    """A 503: the server cannot take the request now, and may later."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(503, code, message)


class StartupError(Exception):
    """Ends the process with a message for the operator, and no traceback."""


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "The gateway failed; its log has the cause.")


def disconnected() -> ApiError:
    return ApiError(499, "disconnected", "The client left.")


def no_engine() -> ApiError:
    return UnavailableError("no_engine", "No engine is ready.")


def draining() -> ApiError:
    return UnavailableError("draining", "The server is shutting down.")


def quoted(text: str) -> str:
    """A client's text in quotes for an error message, cut so that no error echoes a whole body."""
    return repr(text if len(text) <= 64 else text[:64] + "...")
