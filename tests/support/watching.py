"""What an operator's tools would see: a scrape, and an OpenTelemetry collector on loopback."""

import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import wait_until

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Scrape:
    def __init__(self, *addresses):
        self.samples = []
        for address in addresses:
            with DIRECT.open(f"http://{address}/metrics", timeout=30) as response:
                families = text_string_to_metric_families(response.read().decode())
            self.samples += (sample for family in families for sample in family.samples)

    def __call__(self, name, **labels):
        """The sum of the series that match, or None if there is none."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"tokenloom:{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *exception):
        self._server.stop(None)

    def Export(self, request, context):
        for group in request.resource_spans:
            service = _values(group.resource.attributes)["service.name"]
            self.spans += (
                SimpleNamespace(
                    name=span.name,
                    service=service,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    attributes=_values(span.attributes),
                )
                for scope in group.scope_spans
                for span in scope.spans
            )
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id, count):
        """Waits for that many spans."""
        wait_until(lambda: sum(span.trace == trace_id for span in self.spans) >= count, 30)
        return [span for span in self.spans if span.trace == trace_id]


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}
