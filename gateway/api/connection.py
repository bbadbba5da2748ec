"""uvicorn's HTTP connection, with what ASGI does not offer.

The step loop needs a write that never waits, and to know when a client's buffer is full. A reply
needs to hear of a disconnect without a task of its own. And a client that sends or reads too slowly
has to be dropped. All use of uvicorn's internals is in this file.
"""

from __future__ import annotations

import asyncio
import re
from time import monotonic
from typing import Any, Protocol, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.api.outlet import Outlet

SCOPE_KEY = "tokenwire.connection"
MAX_HEAD_BYTES = 64 << 10
# Java's client sends this by default. uvicorn declines it, but loses the request's body.
_OFFER_OF_HTTP2 = re.compile(rb"\r\nupgrade: *h2c(?=\r\n|$)", re.IGNORECASE)


class Watcher(Protocol):
    def on_writable(self) -> None: ...

    def on_disconnect(self) -> None: ...


class Connection(HttpToolsProtocol):
    outlet: Outlet
    watcher: Watcher | None = None

    _reading_since: float | None = None
    _head_bytes: int | None = 0
    _unsent = 0
    _stuck_since = 0.0

    @property
    def is_reading(self) -> bool:
        """Whether part of a request is still to come."""
        return self._reading_since is not None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.outlet = Outlet(transport)
        self._reading_since = monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.outlet.is_closed = True
        if self.watcher is not None:
            self.watcher.on_disconnect()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's headers are over {MAX_HEAD_BYTES} bytes.")
                return
            self._head_bytes += len(data)
            if self.cycle is None or self.cycle.response_complete:  # Or it may be a stray CRLF.
                self._reading_since = self._reading_since or monotonic()
            if data.find(b"h2c", 0, MAX_HEAD_BYTES) >= 0:
                head, blank, body = data.partition(b"\r\n\r\n")
                data = _OFFER_OF_HTTP2.sub(b"", head) + blank + body
        super().data_received(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(dict[str, Any], self.scope)[SCOPE_KEY] = self
        self._reading_since = monotonic()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._head_bytes = None
        # A route that waits for the body gives a 408. The extra second lets it speak first.
        self._reading_since = monotonic() + 1

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._head_bytes = 0
        self._reading_since = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self.outlet.is_full = True

    def resume_writing(self) -> None:
        super().resume_writing()
        self.outlet.is_full = False
        self._unsent = 0
        if self.watcher is not None:
            asyncio.get_running_loop().call_soon(self.watcher.on_writable)

    def drop_if_slow(self, now: float, request_timeout: float, reader_timeout: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not unsent or not self._unsent or unsent < self._unsent:
            self._stuck_since = now
        self._unsent = unsent
        since = None if self.pipeline else self._reading_since
        if now - self._stuck_since > reader_timeout or (since and now - since > request_timeout):
            self.transport.abort()
