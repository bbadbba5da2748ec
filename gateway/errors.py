"""Every failure that a client or an operator is told about.

* ApiError: a reply to a client, in its protocol's error shape
  + BadRequestError
  + EngineFailedError
  + UnavailableError
* StartupError: a message on the terminal, and a non-zero exit
"""

from __future__ import annotations


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param


class BadRequestError(ApiError):
    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(400, code, message, param)


class EngineFailedError(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(502, "engine_failed", message)


class UnavailableError(ApiError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(503, code, message)


class StartupError(Exception):
    pass


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "The gateway failed; its log has the cause.")


def disconnected() -> ApiError:
    return ApiError(499, "disconnected", "The client left.")


def no_engine() -> ApiError:
    return UnavailableError("no_engine", "No engine is ready.")


def draining() -> ApiError:
    return UnavailableError("draining", "The server is shutting down.")


def quoted(text: str) -> str:
    """A client's word for a message, cut so that an error never echoes a body."""
    return repr(text if len(text) <= 64 else text[:64] + "...")
