"""Ends the span of an HTTP request, with what its exchange knows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gateway.errors import OVERFLOW
from gateway.generation.generation import CLIENT_LEFT
from gateway.http.exchange import Exchange
from gateway.protocols.registry import CHAT_PROTOCOLS, COMPLETION_PROTOCOLS

if TYPE_CHECKING:
    from gateway.tracing.spans import Span

_IN_CONVERSATION = "/conversations/{conversation_id}"
_OPERATIONS = {protocol.path: "text_completion" for protocol in COMPLETION_PROTOCOLS} | {
    prefix + protocol.path: "chat"
    for protocol in CHAT_PROTOCOLS
    for prefix in ("", _IN_CONVERSATION)
}
_CLIENTS_DOING = CLIENT_LEFT | {"slow_reader", OVERFLOW}
"""The outcomes that are no failure of the server's, although their status may be 200."""


def end_span(span: Span, exchange: Exchange) -> None:
    scope, status, outcome = exchange.scope, exchange.status, exchange.outcome
    method, route = scope["method"], getattr(scope.get("route"), "path", None)
    if method == "POST" and route in _OPERATIONS:
        span.name_generation(_OPERATIONS[route], exchange.model, exchange.adapter)
    else:
        span.name_route(method, route)
    span.note_http(method, route, status)
    span.note_caller(exchange.id, exchange.team)
    span.note_conversation(scope.get("path_params", {}).get("conversation_id"))
    span.note_usage(exchange.usage)
    span.end(outcome, is_failure=not (400 <= status < 500 or outcome in _CLIENTS_DOING))
