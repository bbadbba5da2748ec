"""Whether the environment asks for traces. If it does not, OpenTelemetry's SDK is not loaded."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.tracing.export import Export


def start_export() -> Export | None:
    """Raises `StartupError` if the variables ask for what cannot be done."""
    names = _variable("OTEL_TRACES_EXPORTER").lower()
    has_endpoint = _otlp_variable("ENDPOINT")
    exporters = {name.strip() for name in names.split(",")} - {""} or {"otlp"}
    is_disabled = _variable("OTEL_SDK_DISABLED").lower() == "true" or exporters == {"none"}
    if is_disabled or not (names or has_endpoint):
        return None
    from gateway.tracing.export import Export

    return Export(sorted(exporters - {"none"}), _otlp_variable("PROTOCOL").lower())


def _otlp_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
