"""What every request passes through: the access check, error replies, a count, a log line."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.utils import ClientDisconnected

from gateway.budget import Budget
from gateway.errors import ApiError, internal_error
from gateway.http.access import HEALTH_PATHS, Access
from gateway.http.accounting import Accounting
from gateway.http.clients import Clients
from gateway.http.exchange import Exchange
from gateway.protocols.registry import error_shape_of
from gateway.serving.json_text import to_json
from gateway.serving.rates.limits import OverRateError

if TYPE_CHECKING:
    from gateway.tracing.spans import Tracer

log = logging.getLogger(__name__)

_PROBES = HEALTH_PATHS | {"/metrics"}
_EXTRA_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class Guard:
    """The ASGI middleware around every route."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        access: Access,
        accounting: Accounting,
        budget: Budget,
        clients: Clients,
        tracer: Tracer | None = None,
    ) -> None:
        self._app = app
        self._access = access
        self._accounting = accounting
        self._budget = budget
        self._clients = clients
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._budget, self._clients.limits)
        is_http = scope["type"] == "http"
        is_open = False
        if self._tracer and is_http and scope["path"] not in _PROBES:
            exchange.span = self._tracer.start(exchange.trace_context)
        try:
            self._access.check(exchange)
            is_open = is_http and exchange.connection.transport.is_trusted
            self._clients.open_requests += is_open
            await self._app(scope, receive, exchange.send)
        except ClientDisconnected:  # Before its WebSocket was accepted. uvicorn expects this back.
            exchange.outcome = "disconnected"
            raise
        except Exception as caught:
            await _answer_failure(exchange, caught)
        finally:
            self._clients.open_requests -= is_open
            if is_http and exchange.connection.transport.is_closing():
                exchange.connection.on_closing()  # Or uvicorn would log the unfinished reply.
            if not exchange.outlives_reply:
                exchange.release()
                if scope["path"] not in _PROBES:
                    self._accounting.account(exchange)


async def _answer_failure(exchange: Exchange, caught: Exception) -> None:
    error = caught if isinstance(caught, ApiError) else internal_error()
    if error is not caught:
        log.error("Request %s failed.", exchange.id, exc_info=caught)
    # These hold the request's frames, often in a cycle, and so its body until the next collection.
    caught.__traceback__ = caught.__context__ = None
    exchange.outcome = error.code
    if exchange.scope["type"] != "http":
        await exchange.send({"type": "websocket.close", "code": 1008})
    elif exchange.status:
        exchange.connection.transport.abort()  # So that it cannot pass for a whole reply.
    elif refusal := exchange.connection.refusal:  # The connection has answered, and closed.
        exchange.status, exchange.outcome = refusal.status, refusal.code
    else:
        headers = _EXTRA_HEADERS.get(error.status, {})
        if isinstance(error, OverRateError):
            headers = error.headers
        shape = error_shape_of(exchange.scope["path"], exchange.headers)
        await exchange.reply(to_json(shape(error)), error.status, headers)
