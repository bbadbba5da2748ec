"""A request's one count and one log line, made when its work ends."""

from __future__ import annotations

from time import monotonic, time
from typing import Any

from gateway.generation.generation import CLIENT_LEFT
from gateway.generation.job import Usage
from gateway.generation.ledger import Account, Ledger
from gateway.http.exchange import Exchange
from gateway.http.linked_use import LinkedUse
from gateway.http.request_span import end_span
from gateway.serving.metrics import Metrics
from gateway.serving.rates.limits import RateLimits
from gateway.serving.request_log import RequestLog

MAX_LABEL_LETTERS = 256
"""A client's own text is cut to this length in a log line."""
_WITHOUT_FAULT = CLIENT_LEFT | {"ok"}


class Accounting:
    """Adds each request that has ended to the ledger, to the metrics and to the request log."""

    def __init__(
        self, ledger: Ledger, metrics: Metrics, request_log: RequestLog, rates: RateLimits
    ) -> None:
        self.rates = rates
        """Whoever starts a generation asks these first."""
        self._ledger = ledger
        self._metrics = metrics
        self._request_log = request_log

    def account(self, exchange: Exchange) -> None:
        if exchange.charge:  # If its generation never started, it is still open.
            exchange.charge.give_back()
        if exchange.outcome not in _WITHOUT_FAULT and not self._ledger.is_followed(exchange):
            exchange.usage = {}  # An error is all that its client got.
        line = _line(exchange, exchange.id, exchange.outcome, exchange.arrived)
        if exchange.adapter:
            line["adapter"] = exchange.adapter
        if exchange.user:
            line["user"] = exchange.user[:MAX_LABEL_LETTERS]
        if exchange.held_seconds is not None:
            line["held_seconds"] = round(exchange.held_seconds, 3)
        _add_trace_id(line, exchange.trace_context.traceparent)
        self._enter(exchange, (exchange.team.name, exchange.model), exchange.usage, line)
        if exchange.span:
            end_span(exchange.span, exchange)

    def account_linked(self, link: Exchange, request: LinkedUse, outcome: str) -> None:
        """For one of the requests that a link carries. The link's own line has no tokens."""
        line = _line(link, request.id[:MAX_LABEL_LETTERS], outcome, request.arrived)
        if request.adapter:
            line["adapter"] = request.adapter
        _add_trace_id(line, request.traceparent)
        usage = request.usage(outcome)
        if request.on_end:
            request.on_end(request.output_tokens if usage else None)
        self._enter(request, request.account, usage, line)

    def _enter(self, request: object, account: Account, usage: Usage, line: dict[str, Any]) -> None:
        team, model = account
        self._ledger.enter(request, account, usage)
        self._metrics.requests[line["route"], line["outcome"], team, model] += 1
        if team:
            line["team"] = team
        if model:
            line["model"] = model
        for name, count in usage.items():
            line |= count if isinstance(count, dict) else {name: count}
        self._request_log.add(line)


def _add_trace_id(line: dict[str, Any], traceparent: str | None) -> None:
    if traceparent:
        line["trace_id"] = traceparent[3:35]


def _line(exchange: Exchange, request_id: str, outcome: str, arrived: float) -> dict[str, Any]:
    line = {
        "time": round(time(), 3),
        "request_id": request_id,
        "method": exchange.scope.get("method", "GET"),
        # The route's pattern, never the path, which may hold a stream's credential.
        "route": getattr(exchange.scope.get("route"), "path", "other"),
        "status": exchange.status,
        "outcome": outcome,
        "seconds": round(monotonic() - arrived, 4),
    }
    if exchange.key_digest:
        line["key"] = exchange.key_digest[:8]
    return line
