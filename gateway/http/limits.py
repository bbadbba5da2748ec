"""The operator's limits on what a client may send, and on how long it may take."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class HttpLimits:
    """The limits on a connection, each from the option of the same name. Times are in seconds."""

    max_body_bytes: int
    request_timeout: float
    reader_timeout: float
    keep_alive: float
