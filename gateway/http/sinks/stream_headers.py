"""The headers of a stream: what they are, and when they may go."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from gateway.errors import ApiError
from gateway.generation.job import Job
from gateway.http.exchange import Exchange

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",  # nginx holds a stream back under TLS or gzip without it.
    "transfer-encoding": "chunked",
}
_GRACE_SECONDS = 0.25
"""How long headers wait for a first token, so that a quick refusal still gets its status."""


async def start_stream(exchange: Exchange, headers: Mapping[str, str]) -> None:
    await exchange.start(200, STREAM_HEADERS | dict(headers))
    exchange.connection.writer.begin_stream()


class HeaderGate:
    """Holds a stream's headers until the engine has had its chance to refuse the job.

    It so decides whether an error becomes the reply's status, or an event in a 200.
    """

    __slots__ = ("_error", "_grace", "_has_output", "_is_open", "_unanswered")

    def __init__(self, job: Job) -> None:
        self._unanswered = set(job.unchecked)
        self._grace = None if job.unchecked else _GRACE_SECONDS
        self._is_open: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._has_output = False
        self._error: ApiError | None = None

    def heard(self, index: int) -> None:
        """A choice has had an update."""
        self._has_output = True
        self._unanswered.discard(index)
        if not self._unanswered:
            self._open()

    def held(self) -> None:
        """The scheduler holds the job, so its engine may not answer for minutes."""
        self._open()

    def ended(self, error: ApiError | None) -> None:
        self._error = error
        self._open()

    async def wait(self) -> None:
        """Raises an error that has come, unless it is the server's and there is output to send."""
        timer = None
        if self._grace and not self._is_open.done():
            timer = asyncio.get_running_loop().call_later(self._grace, self._open)
        try:
            await self._is_open
        finally:
            if timer:
                timer.cancel()
        if self._error and (self._error.status < 500 or not self._has_output):
            raise self._error

    def _open(self) -> None:
        if not self._is_open.done():
            self._is_open.set_result(None)
