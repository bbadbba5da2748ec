"""A span for each request on a link. The WebSocket has none, as it may last for weeks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gateway.engines.base import Delta, Engine, EngineRequest
from gateway.generation.job import Job, Usage
from gateway.http.exchange import Exchange
from gateway.tracing.context import TraceContext

if TYPE_CHECKING:
    from gateway.tracing.spans import Span, Tracer


@dataclass(slots=True)
class _Open:
    span: Span
    model: str = ""
    """With `adapter`, it is set once the request has passed its checks."""
    adapter: str | None = None


class LinkSpans:
    """The open spans of one link, by the gateway's id for a request."""

    def __init__(self, tracer: Tracer, exchange: Exchange) -> None:
        self._tracer = tracer
        self._exchange = exchange
        self._open: dict[str, _Open] = {}

    def start(self, request: EngineRequest) -> None:
        """Makes the new span the parent in `request`."""
        span = self._tracer.start(TraceContext.checked(request.traceparent, request.tracestate))
        span.note_request(request.adapter, is_streamed=True)
        span.note_caller(request.client_id, self._exchange.team)
        request.traceparent, request.tracestate = span.context
        self._open[request.id] = _Open(span)

    def note_job(self, their_id: str, job: Job, model: str) -> None:
        opened, (request,) = self._open[their_id], job.requests
        opened.model, opened.adapter = model, request.adapter
        opened.span.note_sampling(request.sampling, 1)

    def hear(self, their_id: str, delta: Delta, engine: Engine | None) -> None:
        """It must be shown a request's first id and its last delta."""
        span = self._open[their_id].span
        if delta.token_ids:
            span.first_token(engine.name if engine else None)
        span.note_finish(0, delta.finish_reason)

    def end(self, their_id: str, outcome: str, usage: Usage) -> None:
        """A cancel is no error here, as it is also how a gateway ends a request at a stop."""
        if opened := self._open.pop(their_id, None):
            opened.span.name_generation("text_completion", opened.model, opened.adapter)
            opened.span.note_usage(usage)
            outcome = "ok" if outcome == "cancelled" else outcome
            opened.span.end(outcome, is_failure=outcome == "engine_failed")
