"""An OTLP receiver on loopback, which decodes the real protobuf from HTTP or gRPC."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.trace.v1 import trace_pb2

from harness.servers import eventually


@dataclass
class Span:
    """Ids are in hex. `events` has a name and attributes for each."""

    name: str
    trace_id: str
    id: str
    parent_id: str
    trace_state: str
    attributes: dict
    events: list
    resource: dict
    is_server: bool
    has_failed: bool
    seconds: float


class Collector:
    """`spans` has all that it was sent, and `env` makes a process send to it.

    Over HTTP it answers with `status`, and only while `is_answering` is set.
    """

    def __init__(self, protocol="http/protobuf"):
        self.spans = []
        self.bodies = []
        self.headers = []
        self.status = 200
        self.is_answering = threading.Event()
        self.is_answering.set()
        port = self._serve_grpc() if protocol == "grpc" else self._serve_http()
        self.url = f"http://127.0.0.1:{port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_BSP_SCHEDULE_DELAY": "10"}
        if protocol == "grpc":
            self.env["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.is_answering.set()
        self._stop()

    def wait_for(self, trace_id, count=1):
        """The spans of a trace, once there are `count` or more."""

        def found():
            spans = [span for span in self.spans if span.trace_id == trace_id]
            return len(spans) >= count and spans

        return eventually(found, 60, 0.005)

    def _take(self, body, headers):
        self.bodies.append(body)
        self.headers.append({name.lower(): value for name, value in headers})
        for group in service.ExportTraceServiceRequest.FromString(body).resource_spans:
            resource = _values(group.resource.attributes)
            self.spans += [_span(s, resource) for scope in group.scope_spans for s in scope.spans]

    def _serve_http(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.headers["content-encoding"] == "gzip":
                    body = gzip.decompress(body)
                collector.is_answering.wait()
                status = collector.status if self.path == "/v1/traces" else 404
                if status == 200:
                    collector._take(body, self.headers.items())
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                return

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *_: None  # A sender may have been killed.
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self):
        import grpc

        def export(body, context):
            self._take(body, context.invocation_metadata())
            return b""

        name = service.DESCRIPTOR.services_by_name["TraceService"].full_name
        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        server = grpc.server(
            ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(name, methods)]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: server.stop(None).wait()
        return port


def _span(span, resource):
    return Span(
        name=span.name,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex(),
        trace_state=span.trace_state,
        attributes=_values(span.attributes),
        events=[(event.name, _values(event.attributes)) for event in span.events],
        resource=resource,
        is_server=span.kind == trace_pb2.Span.SPAN_KIND_SERVER,
        has_failed=span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        seconds=(span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
    )


def _values(attributes):
    return {attribute.key: _value(attribute.value) for attribute in attributes}


def _value(value):
    if (kind := value.WhichOneof("value")) == "array_value":
        return [_value(item) for item in value.array_value.values]
    return kind and getattr(value, kind)
