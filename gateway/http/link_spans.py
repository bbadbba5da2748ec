"""A span for each request on a link. The WebSocket has none, as it may last for weeks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gateway.engines.base import Delta, Engine, EngineRequest, Failure, Fault
from gateway.generation.job import Job, Usage
from gateway.http.exchange import Exchange
from gateway.tracing.context import TraceContext

if TYPE_CHECKING:
    from gateway.tracing.spans import Span, Tracer


@dataclass(slots=True)
class _Open:
    span: Span
    adapter: str | None
    model: str = ""
    """Set once the request has passed its checks."""
    usage: Usage = field(default_factory=dict)
    failure: Failure | None = None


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
        self._open[request.id] = _Open(span, request.adapter)

    def note_job(self, their_id: str, job: Job, model: str) -> None:
        opened = self._open[their_id]
        opened.model, opened.usage["prompt_tokens"] = model, job.prompt_tokens
        opened.span.note_sampling(job.requests[0].sampling, 1)

    def hear(self, their_id: str, delta: Delta, engine: Engine | None) -> None:
        """It must be shown a request's first id, its cached count and its last delta."""
        if opened := self._open.get(their_id):
            if delta.token_ids:
                opened.span.first_token(engine.name if engine else None)
            if delta.cached_tokens is not None:
                opened.usage["prompt_tokens_details"] = {"cached_tokens": delta.cached_tokens}
            opened.span.note_finish(0, delta.finish_reason)
            opened.failure = delta.failure

    def end(self, their_id: str, output_tokens: int) -> None:
        """An abort is no error, as that is also how the gateway ends a request at a stop string."""
        if opened := self._open.pop(their_id, None):
            span, failure = opened.span, opened.failure
            span.name_generation("text_completion", opened.model, opened.model and opened.adapter)
            if opened.usage:
                span.note_usage(opened.usage | {"completion_tokens": output_tokens})
            if failure is None or failure.is_pause:
                span.end("paused" if failure else "ok", is_failure=False)
            else:
                span.end(failure.fault.value, is_failure=failure.fault is not Fault.REFUSED)
