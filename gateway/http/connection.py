"""uvicorn's HTTP connection, with limits and with what ASGI does not offer.

The step loop needs a write that never waits, and to know when a client's buffer is full. A reply
needs to hear of a disconnect without a task of its own. Requests are parsed one at a time: those
pipelined behind wait as bytes in the `ClientSocket`, which goes on reading and so sees a close.
This file, `websocket.py` and `listening.py` hold the subclasses of uvicorn's internal classes.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Protocol, cast

import httptools
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from gateway.errors import ApiError, UnavailableError
from gateway.http.chunk_writer import ChunkWriter, UnframedWriter
from gateway.http.client_socket import ClientSocket
from gateway.http.clients import Clients
from gateway.http.framing import MAX_HEADERS, RequestFraming, too_large
from gateway.protocols.registry import error_shape_of
from gateway.serving.json_text import to_json

SCOPE_KEY = "tokenwire.connection"
_IDLE_SECONDS = 75  # Longer than a proxy's usual 60, so that the proxy closes first.


class Watcher(Protocol):
    """Hears what happens to the connection while its request is served. See `watching.py`."""

    @property
    def on_disconnect(self) -> Callable[[], object]: ...

    @property
    def on_writable(self) -> Callable[[], object] | None: ...


class Connection(HttpToolsProtocol):
    """One client's HTTP/1.1 or HTTP/1.0 connection."""

    transport: ClientSocket  # type: ignore[assignment]
    writer: ChunkWriter
    watcher: Watcher | None = None
    refusal: ApiError | None = None
    """The error with which the connection itself has answered, and closed."""

    def __init__(self, clients: Clients, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._clients = clients
        self._framing: RequestFraming | None = RequestFraming()
        """None between a request's last byte and the next one's first."""
        self._may_keep_alive = False
        self._waited = 0.0
        """Seconds spent on the present head, body or idle spell."""
        self._was_backed_up = False

    @property
    def is_serving(self) -> bool:
        return self._has_request and (self._framing is None or self.cycle.response_started)

    @property
    def is_replying(self) -> bool:
        return self._has_request and self.cycle.response_started

    @property
    def held_bytes(self) -> int:
        head = self._framing.head_bytes if self._framing else 0
        return head + (len(self.cycle.body) if self.cycle else 0)

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    # The socket

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.writer = ChunkWriter(transport)
        self._raw_transport = transport
        socket = ClientSocket(transport, self, self._clients.forget)
        super().connection_made(cast(asyncio.Transport, socket))
        if not self._clients.admit(socket):
            message = "The server has all the connections that it takes."
            self._refuse(UnavailableError("overloaded", message))
            socket.close_now()

    def on_closing(self) -> None:
        self.writer.is_closed = True
        if self._has_request:
            self.cycle.disconnected = True

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.watcher is not None:
            self.watcher.on_disconnect()

    def pause_writing(self) -> None:
        super().pause_writing()
        self.writer.is_full = True

    def resume_writing(self) -> None:
        super().resume_writing()
        self.writer.is_full = False
        if self.watcher is not None and self.watcher.on_writable:
            self.loop.call_soon(self.watcher.on_writable)

    def tick(self, seconds: float) -> None:
        if self.is_serving:
            # A close would go unseen behind input that nobody reads, so give that input up.
            if self.transport.is_backed_up and self._was_backed_up:
                self.cycle.keep_alive = False
                self.transport.discard_input()
            self._was_backed_up = self.transport.is_backed_up
            return
        timeout = self._clients.limits.request_timeout
        if self._waited <= (timeout if self._framing else _IDLE_SECONDS):
            self._waited += seconds
        elif self._has_request:
            reason = f"The body did not arrive within {timeout:g} seconds."
            self._refuse(ApiError(408, "request_timeout", reason))
        else:
            self.transport.close()

    # Parsing

    def take(self, waiting: bytearray) -> int:
        if self._framing is None:
            if self._has_request or self.writer.is_full:
                return 0
            self._framing, self._waited = RequestFraming(), 0
        try:
            piece = self._framing.next_piece(waiting)
            self._parse(piece)
        except ApiError as error:
            self._refuse(error)
            return 0
        return len(piece)

    def _parse(self, piece: bytes | bytearray) -> None:
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade:
            self._upgrade()
        except httptools.HttpParserCallbackError as error:
            cause = error.__context__
            raise (cause if isinstance(cause, ApiError) else _not_http("Bad URL")) from None
        except httptools.HttpParserError as error:
            raise _not_http(str(error)) from None

    def _upgrade(self) -> None:
        method = self.parser.get_method()
        if method == b"CONNECT" or not self.url.isascii():
            raise _not_http("Bad URL")
        if self._should_upgrade():
            self.handle_websocket_upgrade()
            return
        # Java's client offers HTTP/2 by default. The parser skips the body of any such offer, so
        # it is given the head again without it.
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._parse(b"\r\n".join([*lines, b"", b""]))

    def on_message_begin(self) -> None:
        if self._framing is None:  # The one before ended in the middle of a piece.
            raise _not_http("A line must end with CRLF")
        super().on_message_begin()
        cast(dict[str, Any], self.scope)[SCOPE_KEY] = self
        self.transport.used_at = monotonic()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._framing and self._framing.in_body:
            return  # A trailer, which must not pass for a header.
        if len(self.headers) >= MAX_HEADERS:
            raise too_large(f"The request has over {MAX_HEADERS} headers.")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        assert self._framing is not None
        if self.parser.get_http_version() not in ("1.1", "1.0"):
            raise _not_http("Only HTTP/1.1 and HTTP/1.0 are spoken")
        if self.parser.should_upgrade():
            self.scope["method"] = self.parser.get_method().decode()
            return
        self._framing.begin_body(int(dict(self.headers).get(b"content-length", 0)))
        self._waited, self._was_backed_up = 0, False
        super().on_headers_complete()
        # A reply that starts before the body has ended closes the connection, and the rest of
        # that body is never parsed.
        self._may_keep_alive, self.cycle.keep_alive = self.cycle.keep_alive, False

    def on_body(self, body: bytes) -> None:
        assert self._framing is not None
        self._framing.count_body(len(body))
        if not self.cycle.response_started:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self._framing = None
            self.cycle.keep_alive = self._may_keep_alive and not self.cycle.response_started
            self.flow.resume_reading()  # To see a close, even if the route reads no body.

    # Replying

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        if cycle.scope["http_version"] == "1.0":
            cycle.waiting_for_100_continue = False
            was_full, self.writer = self.writer.is_full, UnframedWriter(self._raw_transport)
            self.writer.is_full = was_full
            app = partial(_without_chunks, app, cycle)
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        self._waited = 0
        self.cycle.body = bytearray()
        self.transport.used_at = monotonic()
        self.transport.feed_soon()

    def _refuse(self, error: ApiError) -> None:
        self.refusal = error
        if not self.is_replying:
            path = self.cycle.scope["path"] if self._has_request else ""
            body = to_json(error_shape_of(path)(error))
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n"
            self.transport.write(STATUS_LINE[error.status] + head % len(body) + b"\r\n" + body)
        self.transport.close()


def _not_http(reason: str) -> ApiError:
    return ApiError(400, "invalid_http", f"The request is not valid HTTP: {reason}.")


async def _without_chunks(
    app: ASGIApp, cycle: RequestResponseCycle, scope: Scope, receive: Receive, send: Send
) -> None:
    """HTTP/1.0 has no chunks: a body of unknown length ends where the connection does."""
    has_length = False

    async def send_unframed(message: Message) -> None:
        nonlocal has_length
        if message["type"] == "http.response.start":
            headers = [pair for pair in message["headers"] if pair[0] != b"transfer-encoding"]
            message = {**message, "headers": headers}
            if not (has_length := b"content-length" in dict(headers)):
                cycle.chunked_encoding = False
        elif not has_length:
            cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    await app(scope, receive, send_unframed)
