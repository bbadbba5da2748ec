"""The listening sockets, and uvicorn set up to serve them with our connections."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from gateway.errors import StartupError
from gateway.http.clients import Clients
from gateway.http.connection import Connection
from gateway.http.websocket import WebSocketConnection

_BACKLOG = 8192
_PING_SECONDS = 20


class HttpServer(uvicorn.Server):
    """uvicorn's server, which leaves signals and timeouts to us."""

    def __init__(self, app: ASGIApp, clients: Clients) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=partial(Connection, clients),  # type: ignore[arg-type]
                ws=WebSocketConnection,
                ws_max_size=clients.limits.max_body_bytes,
                ws_ping_interval=min(_PING_SECONDS, clients.limits.reader_timeout),
                ws_ping_timeout=clients.limits.reader_timeout,
                ws_per_message_deflate=False,
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=_BACKLOG,
                timeout_graceful_shutdown=2,
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would stop listening at once, and readiness must still answer.


def listen(host: str, port: int) -> socket.socket:
    """`::` is every address: of both families, or of IPv4 on a kernel that has no IPv6."""
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}:{port}: {error}") from None
