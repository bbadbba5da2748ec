"""What every request passes through: the access check, error replies, a count, a log line."""

from __future__ import annotations

import logging
from time import monotonic, time

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.access import HEALTH_PATHS, Access
from gateway.api.exchange import Exchange, to_json
from gateway.errors import ApiError, internal_error
from gateway.state import Gateway

log = logging.getLogger(__name__)

_PROBES = HEALTH_PATHS | {"/metrics"}
_EXTRA_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class Guard:
    """The ASGI middleware around every route."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway
        self._access = Access(gateway.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._gateway, scope, receive, send)
        is_http = scope["type"] == "http"
        self._gateway.requests_open += is_http
        try:
            self._access.check(exchange)
            await self._app(scope, receive, exchange.send)
        except Exception as caught:
            error = caught if isinstance(caught, ApiError) else internal_error()
            if error is not caught:
                log.exception("Request %s failed.", exchange.id)
            exchange.outcome = error.code
            if not is_http:
                await send({"type": "websocket.close", "code": 1008})
            elif exchange.status:
                exchange.connection.transport.abort()  # So that it cannot pass for a whole reply.
            else:
                headers = _EXTRA_HEADERS.get(error.status, {})
                await exchange.reply(to_json(error.body()), error.status, headers)
        finally:
            self._gateway.requests_open -= is_http
            exchange.release()
            if scope["path"] not in _PROBES:
                self._record(exchange)

    def _record(self, exchange: Exchange) -> None:
        # The route's pattern, never the path, which may hold a stream's credential.
        route = getattr(exchange.scope.get("route"), "path", "other")
        self._gateway.metrics.requests[route, exchange.outcome] += 1
        line = {
            "time": round(time(), 3),
            "request_id": exchange.id,
            "method": exchange.scope.get("method", "GET"),
            "route": route,
            "status": exchange.status,
            "outcome": exchange.outcome,
            "seconds": round(monotonic() - exchange.arrived, 4),
            **exchange.usage,
        }
        if exchange.owner:
            line["key"] = exchange.owner[:8]
        if traceparent := exchange.traceparent:
            line["trace_id"] = traceparent[3:35]
        self._gateway.request_log.add(line)
