"""OpenTelemetry's SDK, which reads the `OTEL_*` variables itself and sends spans from a thread.

The provider is never made the global one. That is vLLM's, where it runs in this process.
"""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Sequence
from importlib import metadata
from time import monotonic

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from gateway.errors import StartupError, quoted
from gateway.tracing.spans import Tracer

log = logging.getLogger(__name__)

FLUSH_SECONDS = 3.0
"""The longest that an exit waits for the collector."""

_QUIET_SECONDS = 60.0
_EXPORTERS = "opentelemetry_traces_exporter"
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class Export:
    """The process's tracer, and what sends its spans."""

    def __init__(self, exporters: Sequence[str], protocol: str) -> None:
        """`exporters` are names of entry points. `protocol` says which one `otlp` stands for."""
        names = [_otlp_exporter(protocol) if name == "otlp" else name for name in exporters]
        version = metadata.version("tokenwire")
        try:
            self._provider = TracerProvider(resource=_resource(version), shutdown_on_exit=False)
            for exporter in map(_load_exporter, dict.fromkeys(names)):
                self._provider.add_span_processor(BatchSpanProcessor(exporter))
        except (ValueError, OSError) as error:
            raise StartupError(f"The OTEL_* variables cannot be used: {error}") from None
        self.tracer = Tracer(self._provider.get_tracer("tokenwire", version))
        theirs = logging.getLogger("opentelemetry")
        theirs.handlers, theirs.propagate = [_Complaints()], False
        log.info("Exporting traces with %s.", " and ".join(names))

    def close(self) -> None:
        """Send the spans that wait. The SDK alone would give a dead collector half a minute."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)
        if flushing.is_alive():
            log.warning("The collector has not taken the last spans, so they are lost.")


class _Complaints(logging.Handler):
    """Passes on a line a minute from each of the SDK's modules, which log every try that fails."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._last_heard: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("opentelemetry.trace."):  # Of a client's header, which it quotes.
            return
        if (now := monotonic()) - self._last_heard.get(record.name, -math.inf) >= _QUIET_SECONDS:
            self._last_heard[record.name] = now
            log.warning("Tracing: %.500s", record.getMessage())


def _resource(version: str) -> Resource:
    found = Resource.create()
    if str(found.attributes[SERVICE_NAME]).startswith("unknown_service"):
        found = found.merge(Resource({SERVICE_NAME: "tokenwire"}))
    return Resource({SERVICE_VERSION: version}).merge(found)


def _otlp_exporter(protocol: str) -> str:
    if name := _OTLP_EXPORTERS.get(protocol or "http/protobuf"):
        return name
    raise StartupError(
        f"OpenTelemetry's SDK for Python has no OTLP protocol {quoted(protocol)}. "
        "Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or grpc."
    )


def _load_exporter(name: str) -> SpanExporter:
    installed = metadata.entry_points(group=_EXPORTERS)
    try:
        kind = installed[name].load()
    except (KeyError, ImportError):
        package = f"opentelemetry-exporter-{name.replace('_', '-')}"
        raise StartupError(
            f"The trace exporter {quoted(name)} is not installed. Install the package that has it, "
            f"usually {package}, or set OTEL_TRACES_EXPORTER to one of: "
            f"{', '.join(sorted(installed.names - {name}))}."
        ) from None
    exporter: SpanExporter = kind()
    return exporter
