"""A request's span, under the names of OpenTelemetry's conventions for HTTP and for GenAI.

Nothing here takes a prompt, a reply, a stop string or an error's message, which may quote those.
"""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import Any, Protocol

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.team import Team
from gateway.tracing.context import TraceContext, trace_headers

MAX_TEXT_LENGTH = 256
"""Of a string that a client chose."""
MAX_EVENTS_OF_A_KIND = 16
MAX_FINISH_REASONS = 128

_PROPAGATOR = TraceContextTextMapPropagator()


class SamplingValues(Protocol):
    """The settings that the conventions have names for."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    presence_penalty: float
    frequency_penalty: float


class Tracer:
    """Starts the span of each request."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def start(self, parent: TraceContext) -> Span:
        # Never the current context, which is vLLM's to set where it runs in this process.
        context = _PROPAGATOR.extract(trace_headers(*parent), Context())
        return Span(self._tracer.start_span("request", context, trace.SpanKind.SERVER))


class Span:
    """Gathers what the layers learn of one request. It gets its name and attributes as it ends."""

    __slots__ = ("_events", "_finish_reasons", "_span", "_started", "_values", "context")

    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self._started = monotonic()
        self._values: dict[str, Any] = {}
        self._events: dict[str, int] = {}
        self._finish_reasons: dict[int, str] = {}
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, trace.set_span_in_context(span, Context()))
        self.context = TraceContext(headers.get("traceparent"), headers.get("tracestate"))
        """For engines, whose spans are then this one's children."""

    def note_request(self, model: str | None, *, is_streamed: bool) -> None:
        """`model` is as the client wrote it, and may not be served."""
        self._note_text("gen_ai.request.model", model)
        self._values["gen_ai.request.stream"] = is_streamed

    def note_conversation(self, conversation_id: str | None) -> None:
        self._note_text("gen_ai.conversation.id", conversation_id)

    def note_response_id(self, response_id: str | None) -> None:
        self._note_text("gen_ai.response.id", response_id)

    def note_http(self, method: str, route: str | None, status: int) -> None:
        """`route` is a pattern. A path may hold a stream's credential."""
        self._values["http.request.method"] = method
        self._note_text("http.route", route)
        if status:
            self._values["http.response.status_code"] = status

    def note_caller(self, request_id: str | None, team: Team) -> None:
        self._note_text("tokenwire.request.id", request_id)
        self._note_text("tokenwire.team", team.name)

    def note_sampling(self, sampling: SamplingValues, choices: int) -> None:
        self._values |= {
            "gen_ai.request.max_tokens": sampling.max_tokens,
            "gen_ai.request.temperature": float(sampling.temperature),
            "gen_ai.request.top_p": float(sampling.top_p),
            "gen_ai.request.presence_penalty": float(sampling.presence_penalty),
            "gen_ai.request.frequency_penalty": float(sampling.frequency_penalty),
        }
        if sampling.top_k:
            self._values["gen_ai.request.top_k"] = float(sampling.top_k)
        if sampling.seed is not None:
            self._values["gen_ai.request.seed"] = sampling.seed
        if choices != 1:
            self._values["gen_ai.request.choice.count"] = choices

    def note_finish(self, index: int, reason: str | None) -> None:
        """A later call for the same choice corrects an earlier one."""
        if reason and index < MAX_FINISH_REASONS:
            self._finish_reasons[index] = reason

    def note_usage(self, usage: Mapping[str, Any]) -> None:
        """From OpenAI's form."""
        prompt = usage.get("prompt_tokens_details", {})
        completion = usage.get("completion_tokens_details", {})
        counts = {
            "gen_ai.usage.input_tokens": usage.get("prompt_tokens"),
            "gen_ai.usage.output_tokens": usage.get("completion_tokens"),
            "gen_ai.usage.cache_read.input_tokens": prompt.get("cached_tokens"),
            "gen_ai.usage.reasoning.output_tokens": completion.get("reasoning_tokens"),
        }
        self._values |= {name: count for name, count in counts.items() if count is not None}

    def hold_began(self) -> None:
        self._add_event("hold", {})

    def hold_ended(self, seconds: float) -> None:
        self._add_event("hold_end", {"tokenwire.held_seconds": seconds})

    def first_token(self, engine: str | None) -> None:
        """Only the first call counts."""
        if "first_token" not in self._events:
            self._values["gen_ai.response.time_to_first_chunk"] = monotonic() - self._started
            self._add_event("first_token", {"tokenwire.engine": engine})

    def failover(
        self, kind: str, *, choice: int, output_tokens: int, source: str | None, target: str | None
    ) -> None:
        """`source` and `target` name engines. One that failed, or has to wait, has no target."""
        values = {
            "tokenwire.failover.kind": kind,
            "tokenwire.failover.from": source,
            "tokenwire.failover.to": target,
            "tokenwire.choice": choice,
            "tokenwire.output_tokens": output_tokens,
        }
        self._values["tokenwire.failovers"] = self._add_event("failover", values)

    def name_generation(self, operation: str, model: str, adapter: str | None) -> None:
        """`model` is empty unless it is served, so no client can make up a span's name."""
        values, served = self._values, adapter or model
        values["gen_ai.operation.name"] = operation
        values["gen_ai.provider.name"] = "tokenwire"
        if served:
            self._note_text("gen_ai.response.model", served)
            operation += f" {values.setdefault('gen_ai.request.model', served)}"
        self._span.update_name(operation)

    def name_route(self, method: str, route: str | None) -> None:
        self._span.update_name(f"{method} {route}" if route else method)

    def end(self, outcome: str, *, is_failure: bool) -> None:
        """`outcome` is `ok` or an error's code. An error of the client's doing is no failure."""
        span, values = self._span, self._values
        if reasons := self._finish_reasons:
            values["gen_ai.response.finish_reasons"] = [reasons[i] for i in sorted(reasons)]
        if outcome != "ok":
            values["error.type"] = outcome
            if is_failure:
                span.set_status(trace.StatusCode.ERROR)
        span.set_attributes(values)
        span.end()

    def _note_text(self, name: str, text: str | None) -> None:
        if text:  # Protobuf refuses half of a surrogate pair.
            self._values[name] = text[:MAX_TEXT_LENGTH].encode(errors="replace").decode()

    def _add_event(self, name: str, values: Mapping[str, Any]) -> int:
        """Returns how many of its kind there have been, with those that were left out."""
        count = self._events[name] = self._events.get(name, 0) + 1
        if count <= MAX_EVENTS_OF_A_KIND:
            known = {key: value for key, value in values.items() if value is not None}
            self._span.add_event(name, known)
        return count
