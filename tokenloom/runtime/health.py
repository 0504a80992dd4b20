"""The standard health and reflection services, with liveness told from readiness."""

import contextlib
from collections.abc import AsyncIterator, Iterable

import grpc

from tokenloom.runtime import rpc

try:
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc
    from grpc_reflection.v1alpha import reflection
except ImportError:  # A checkout that was never installed can still answer requests.
    _INSTALLED = False
else:
    _INSTALLED = True

LIVENESS = "liveness"  # NOT_SERVING: restart the process. Every other name is about readiness.
READINESS = "readiness"


class Health:
    def __init__(self, services: Iterable[str] = ()):
        self.ready = False
        self._services = list(services)
        self._servicer = health.aio.HealthServicer() if _INSTALLED else None

    def add_to(self, server: grpc.aio.Server) -> None:
        if self._servicer:
            health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)
            listed = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
            reflection.enable_server_reflection(listed, server)

    async def set(self, ready: bool, live: bool = True) -> None:
        """Call this before a server starts too: the servicer begins as SERVING."""
        self.ready = ready
        if self._servicer:
            statuses = health_pb2.HealthCheckResponse
            states = dict.fromkeys(["", READINESS, *self._services], ready) | {LIVENESS: live}
            for name, good in states.items():
                await self._servicer.set(name, statuses.SERVING if good else statuses.NOT_SERVING)

    @contextlib.asynccontextmanager
    async def on_own_port(self, host: str, port: int | None) -> AsyncIterator[None]:
        """For probes, which speak no TLS and must be answered while the other ports drain."""
        if port is None:
            yield
            return
        server, _ = rpc.listen(host, port)
        if self._servicer:
            health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)
        await server.start()
        try:
            yield
        finally:
            await server.stop(grace=None)
