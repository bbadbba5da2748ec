"""A request's one count and one log line, made when its work ends."""

from __future__ import annotations

from time import monotonic, time

from gateway.http.exchange import Exchange

_OUTLIVES = "tokenwire.outlives_reply"


def account_later(exchange: Exchange) -> None:
    """The work goes on after the reply. Whoever ends it must release and account it."""
    exchange.scope[_OUTLIVES] = True


def is_accounted_later(exchange: Exchange) -> bool:
    return _OUTLIVES in exchange.scope


def account(exchange: Exchange) -> None:
    # The route's pattern, never the path, which may hold a stream's credential.
    route = getattr(exchange.scope.get("route"), "path", "other")
    exchange.gateway.metrics.requests[route, exchange.outcome] += 1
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
    exchange.gateway.request_log.add(line)
