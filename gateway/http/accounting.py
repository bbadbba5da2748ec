"""A request's one count and one log line, made when its work ends."""

from __future__ import annotations

from time import monotonic, time

from gateway.http.exchange import Exchange
from gateway.http.request_span import end_span
from gateway.serving.metrics import Metrics
from gateway.serving.request_log import RequestLog


class Accounting:
    """Adds each request that has ended to the metrics and to the request log."""

    def __init__(self, metrics: Metrics, request_log: RequestLog) -> None:
        self._metrics = metrics
        self._request_log = request_log

    def account(self, exchange: Exchange) -> None:
        # The route's pattern, never the path, which may hold a stream's credential.
        route = getattr(exchange.scope.get("route"), "path", "other")
        self._metrics.requests[route, exchange.outcome] += 1
        line = {
            "time": round(time(), 3),
            "request_id": exchange.id,
            "method": exchange.scope.get("method", "GET"),
            "route": route,
            "status": exchange.status,
            "outcome": exchange.outcome,
            "seconds": round(monotonic() - exchange.arrived, 4),
        }
        if exchange.held_seconds is not None:
            line["held_seconds"] = round(exchange.held_seconds, 3)
        for name, count in exchange.usage.items():
            line |= count if isinstance(count, dict) else {name: count}
        if exchange.owner:
            line["key"] = exchange.owner[:8]
        if traceparent := exchange.trace_context.traceparent:
            line["trace_id"] = traceparent[3:35]
        self._request_log.add(line)
        if exchange.span:
            end_span(exchange.span, exchange)
