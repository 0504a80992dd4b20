"""Sends spans to an OpenTelemetry collector. The standard OTEL_* variables apply."""

import os
import threading

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenloom.runtime.telemetry.tracing import UNTRACED, Attributes, Span

_FLUSH_SECONDS = 2.0
_W3C = TraceContextTextMapPropagator()


class _Recorded(Span):
    def __init__(self, span: trace.Span):
        self._span = span
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(span))
        self.traceparent = headers["traceparent"]
        self.trace_id = trace.format_trace_id(span.get_span_context().trace_id)

    def note(self, event: str) -> None:
        self._span.add_event(event)

    def end(self, attributes: Attributes | None = None, error: str = "") -> None:
        self._span.set_attributes(attributes or {})
        if error:
            self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.end()


class Tracer:
    def __init__(self, role: str, endpoint: str):
        service = f"{os.environ.get('OTEL_SERVICE_NAME', 'tokenloom')}-{role}"
        resource = Resource.create({"service.name": service})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("tokenloom")

    def start(self, name: str, traceparent: str, is_request: bool) -> Span:
        kind = trace.SpanKind.SERVER if is_request else trace.SpanKind.INTERNAL
        span = self._tracer.start_span(name, _W3C.extract({"traceparent": traceparent}), kind)
        return _Recorded(span) if span.is_recording() else UNTRACED

    def close(self) -> None:
        """Sends what is left, but does not wait long for a collector that is down."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)
