"""uvicorn's WebSocket connection, with limits. The link between two gateways runs on it."""

from __future__ import annotations

from typing import Any, cast

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from gateway.http.client_socket import ClientSocket
from gateway.http.connection import SCOPE_KEY

_PIECE = 2048  # As empty frames, this takes about a millisecond to parse.
_MAX_FRAGMENTS = 16384
_PONG_GRACE_SECONDS = 1


class WebSocketConnection(WebSocketsSansIOProtocol):
    """Parses no frame until a route has accepted the handshake, and then a few at a time."""

    transport: ClientSocket  # type: ignore[assignment]
    is_serving = True
    is_replying = False
    _unfinished_bytes = 0

    @property
    def held_bytes(self) -> int:
        return self._unfinished_bytes

    def take(self, waiting: bytearray) -> int:
        if not self.handshake_complete:
            return 0
        piece = bytes(waiting[:_PIECE])
        self._unfinished_bytes += len(piece)
        self.data_received(piece)
        if not self.frames:
            self._unfinished_bytes = len(self.conn.reader.buffer)
        return len(piece)

    def tick(self, seconds: float) -> None:
        """uvicorn's pings find a peer that has gone."""

    def on_closing(self) -> None:
        self.disconnected = True

    def handle_cont(self, event: Frame) -> None:
        if len(self.frames) < _MAX_FRAGMENTS:
            super().handle_cont(event)
        else:
            self.transport.abort()

    def handle_ping(self) -> None:
        if self.writable.is_set():
            super().handle_ping()
        else:  # Pongs would pile up for a peer that reads nothing.
            self.conn.data_to_send()

    async def run_asgi(self) -> None:
        cast(dict[str, Any], self.scope)[SCOPE_KEY] = self
        await super().run_asgi()

    def keepalive_timeout(self) -> None:
        """After a stall of ours, this timer fires before the pong that has long come is read."""
        self.pong_timer = self.loop.call_later(_PONG_GRACE_SECONDS, super().keepalive_timeout)

    def start_keepalive(self) -> None:
        """Called as the handshake is accepted."""
        super().start_keepalive()
        self.transport.feed_soon()
