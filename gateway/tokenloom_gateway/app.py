"""Puts a gateway together: one port for callers and one for model workers."""

import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tokenloom.runtime import rpc
from tokenloom.runtime.queue import Producer, QueueError
from tokenloom.runtime.queue.embedded import EmbeddedQueue
from tokenloom.runtime.tasks import running
from tokenloom.v1 import generation_pb2, worker_pb2_grpc
from tokenloom_gateway.api.registration import register
from tokenloom_gateway.api.service import GenerationService
from tokenloom_gateway.catalog import Catalog
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.registry import Registry
from tokenloom_gateway.dispatch.worker_service import WorkerService
from tokenloom_gateway.generation import Generator
from tokenloom_gateway.scoring import Scorer
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.text.directory import Tokenizers

_SERVICE = generation_pb2.DESCRIPTOR.services_by_name["GenerationService"]


@dataclass(frozen=True)
class Gateway:
    address: str
    worker_address: str
    registry: Registry
    _tokenizers: Tokenizers
    _health: rpc.Health

    async def become_ready(self, models: frozenset[str] = frozenset()) -> None:
        """Reports SERVING once the tokenizer worker has answered and each model has a worker."""
        await self._tokenizers.listed.wait()
        while not all(self.registry.of_model(model) for model in models):
            await self.registry.changed.wait()
        await self._health.set(serving=True)


def advertised_address(settings: GatewaySettings, worker_port: int) -> str:
    host = settings.advertise_address or settings.host
    if host.count(":") == 1 or "]:" in host:
        return host  # It has a port of its own.
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
        with contextlib.suppress(OSError):
            host = socket.gethostbyname(host)
    return rpc.join_address(host.strip("[]"), worker_port)


@contextlib.asynccontextmanager
async def serving(
    settings: GatewaySettings, tokenizer_address: str, queue: Producer
) -> AsyncIterator[Gateway]:
    """Runs a gateway for as long as the block does. It starts as NOT_SERVING."""
    public, port = rpc.listen(settings.host, settings.port)
    if isinstance(queue, EmbeddedQueue):  # Its workers are on this host.
        internal, worker_port = rpc.listen("127.0.0.1", settings.worker_port)
        worker_address = rpc.join_address("127.0.0.1", worker_port)
        queue.add_to(internal)
    else:
        internal, worker_port = rpc.listen(settings.host, settings.worker_port)
        worker_address = advertised_address(settings, worker_port)

    tokenizers = Tokenizers(tokenizer_address, settings.queue_timeout)
    dispatcher = Dispatcher(queue, worker_address, settings)
    catalog = Catalog(tokenizers, dispatcher.registry, settings)
    scorer = Scorer(catalog, dispatcher, settings.max_backlog)
    register(public, _SERVICE, GenerationService(catalog, Generator(catalog, dispatcher), scorer))
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(
        WorkerService(dispatcher, settings.worker_timeout), internal
    )
    health = rpc.Health(public, [_SERVICE.full_name])
    await health.set(serving=False)
    await internal.start()
    await public.start()
    try:
        async with running(
            tokenizers.keep_listed(), dispatcher.keep_advertised(), dispatcher.keep_queue_filled()
        ):
            address = rpc.join_address(settings.host, port)
            yield Gateway(address, worker_address, dispatcher.registry, tokenizers, health)
    finally:
        await public.stop(grace=None)
        await internal.stop(grace=None)
        await tokenizers.close()
        with contextlib.suppress(QueueError):
            await queue.advertise(worker_address, 0)
        await queue.close()
