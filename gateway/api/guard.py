"""What every request passes through: origin and key checks, error replies, a count, a log line."""

from __future__ import annotations

import hmac
import logging
from hashlib import sha256
from time import monotonic, time
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.exchange import Exchange, to_json
from gateway.api.routes.pages import is_page
from gateway.errors import ApiError, internal_error
from gateway.settings import is_loopback
from gateway.state import Gateway

log = logging.getLogger(__name__)

_PROBES = frozenset({"/health", "/health/live", "/metrics"})
_OWN_CREDENTIAL = "/v1/streams/"
_EXTRA_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class Guard:
    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway
        settings = gateway.settings
        # Digests have one length, so comparing them does not give a key's length away.
        self._keys = [sha256(key.encode()).digest() for key in settings.api_key]
        self._origins = frozenset(settings.origins)
        self._is_private = not (self._keys or settings.allow_anonymous)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._gateway, scope, receive, send)
        is_http = scope["type"] == "http"
        self._gateway.requests_open += is_http
        try:
            self._check_origin(exchange)
            path = scope["path"]
            if self._keys and not (
                path in _PROBES or is_page(path) or path.startswith(_OWN_CREDENTIAL)
            ):
                self._check_key(exchange)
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

    def _check_key(self, exchange: Exchange) -> None:
        scheme, _, key = exchange.headers.get(b"authorization", b"").partition(b" ")
        digest = sha256(key.strip()).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._keys]
        if scheme.lower() != b"bearer" or not any(matches):
            raise ApiError(401, "invalid_api_key", "Send a valid key: `Authorization: Bearer KEY`.")
        exchange.owner = digest.hex()

    def _check_origin(self, exchange: Exchange) -> None:
        """Any page that a user visits can send a POST to their localhost."""
        origin = exchange.header(b"origin")
        if not (origin or b"sec-fetch-site" in exchange.headers):
            return
        if origin in self._origins or "*" in self._origins:
            return
        host = exchange.header(b"host")
        allowed = not origin or origin.partition("://")[2] == host
        # A browser's own word counts too, as a proxy may have rewritten Host.
        allowed |= exchange.header(b"sec-fetch-site") == "same-origin"
        if self._is_private:  # A page can point its own name at 127.0.0.1, and be same-origin.
            allowed &= _names_loopback(host)
        if not allowed:
            message = "Pages of this origin may not call the server. See --allow-origin."
            raise ApiError(403, "origin_not_allowed", message)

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


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
