"""One span a request, and the trace context that engines get.

`context` and `startup` import nothing of OpenTelemetry. The other modules are loaded only if the
environment asks for traces, so all other code names their classes only in annotations.
"""
