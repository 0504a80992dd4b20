"""The state of a gateway at this moment, as gauges and as the answer to GetStatus."""

from collections import Counter as Tally
from collections.abc import Callable

from tokenloom.runtime.release import release
from tokenloom.runtime.telemetry.metrics import MODEL, Gauge, Labels
from tokenloom.v1 import status_pb2 as pb
from tokenloom.v1.status_pb2_grpc import StatusServiceServicer
from tokenloom_gateway.admission.gate import Gate
from tokenloom_gateway.api.calls import Context, call
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.dispatch.dispatcher import Dispatcher

SERVICE = pb.DESCRIPTOR.services_by_name["StatusService"]


class StatusService(StatusServiceServicer):
    def __init__(self, gate: Gate, catalog: Catalog, dispatcher: Dispatcher):
        self._gate = gate
        self._catalog = catalog
        self._dispatcher = dispatcher
        Gauge("open_calls", "Calls that are open.", read=lambda: {(): len(gate)})
        Gauge("queue_up", "1 if the queue can be reached.", read=lambda: {(): dispatcher.reachable})
        for name, meaning, count in (
            ("num_requests_waiting", "Rows that are not running yet.", self._waiting),
            ("queue_depth", "Rows in the backlog or in Redis.", dispatcher.unclaimed_by_model),
            ("workers", "Model workers that take work from this gateway.", self._workers),
        ):
            Gauge(name, meaning, MODEL, read=self._for_every_model(count))

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        async with call(self._gate, context, request):
            status = pb.GetStatusResponse(
                release=release(),
                open_calls=len(self._gate) - 1,
                queue_reachable=self._dispatcher.reachable,
            )
            waiting = self._waiting()
            for name in self._catalog.names():
                model = status.models.add(name=name, queued=waiting[name])
                for worker in self._dispatcher.registry.of_model(name):
                    model.workers.add(
                        fingerprint=worker.hello.fingerprint,
                        backend=worker.hello.backend,
                        precision=worker.hello.precision,
                        load=worker.load,
                        adapters=sorted(worker.hello.adapters),
                    )
            return status

    def _waiting(self) -> Tally[str]:
        """With the requests for a model that has no worker, so that it can be scaled from none."""
        return self._dispatcher.unclaimed_by_model() + Tally(dict(self._catalog.without_worker))

    def _workers(self) -> Tally[str]:
        return Tally(worker.hello.model for worker in self._dispatcher.registry)

    def _for_every_model(self, count: Callable[[], Tally[str]]) -> Callable[[], dict[Labels, int]]:
        return lambda: (
            {(name,): 0 for name in self._catalog.names()}
            | {(name,): value for name, value in count().items()}
        )
