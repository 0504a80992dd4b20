"""Puts a gateway together: one port for callers and one for model workers."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import grpc

from tokenloom.runtime import rpc
from tokenloom.runtime.health import Health
from tokenloom.runtime.queue import Producer, QueueError
from tokenloom.runtime.queue.embedded import EmbeddedQueue
from tokenloom.runtime.stopping import Stop
from tokenloom.runtime.tasks import running
from tokenloom.runtime.tickets import vouching_on_this_host
from tokenloom.runtime.trust import ANYONE, Trust, digest, new_secret
from tokenloom.v1 import generation_pb2, transcription_pb2, worker_pb2_grpc
from tokenloom_gateway.admission.callers import Access, Callers
from tokenloom_gateway.admission.counts import Count, SharedCounts
from tokenloom_gateway.admission.gate import Gate
from tokenloom_gateway.api import status
from tokenloom_gateway.api.generation import GenerationService
from tokenloom_gateway.api.parsing import register
from tokenloom_gateway.api.transcription import TranscriptionService
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.tokenizers import Tokenizers
from tokenloom_gateway.dispatch.worker_service import WorkerService
from tokenloom_gateway.generation.generator import Generator
from tokenloom_gateway.generation.pooling import Pooler
from tokenloom_gateway.generation.scoring import Scorer
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.speech.audio.recording import Recorder
from tokenloom_gateway.speech.audio.spool import Spool
from tokenloom_gateway.speech.transcriber import Transcriber

if TYPE_CHECKING:
    from tokenloom_gateway.http.server import HttpServer

_SERVICE = generation_pb2.DESCRIPTOR.services_by_name["GenerationService"]
_SPEECH_SERVICE = transcription_pb2.DESCRIPTOR.services_by_name["TranscriptionService"]
_NOTICE_SECONDS = 1.0  # For balancers to see that it is not ready, before it refuses anything.
_FLUSH_SECONDS = 1.0  # For the last statuses to reach their callers.
_FIRST_ADVERTISED_SECONDS = 5.0  # The dispatcher renews it.
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gateway:
    address: str
    worker_address: str
    _port: int
    dispatcher: Dispatcher
    _settings: GatewaySettings
    _tokenizers: Tokenizers
    _health: Health
    _gate: Gate
    _public: grpc.aio.Server
    _http: "HttpServer | None"

    @property
    def ports(self) -> tuple[int, int | None]:
        """The public ones: gRPC's, and HTTP's if there is one."""
        return self._port, self._http.port if self._http else None

    async def models_listed(self) -> None:
        await self._tokenizers.listed.wait()

    async def become_ready(self, models: frozenset[str] = frozenset()) -> None:
        """Reports SERVING once the tokenizer worker has answered and each model has a worker."""
        await self.models_listed()
        while not all(map(self.dispatcher.registry.of_model, models)):
            await self.dispatcher.registry.changed.wait()
        await self._health.set(ready=True)

    async def answer_for_children(self, models: frozenset[str]) -> None:
        """Fails readiness while a role is missing. Liveness holds, since it is being restarted."""
        while True:
            served = all(map(self.dispatcher.registry.of_model, models))
            await self._health.set(ready=served and not self._tokenizers.replicas.restarting)
            await self.dispatcher.registry.changed.wait()

    def tokenizer_lost(self) -> None:
        self._tokenizers.replicas.await_restart()
        self.dispatcher.registry.changed.notify()

    async def tokenizer_ready(self, address: str, notice_seconds: float) -> None:
        await self._tokenizers.replicas.restarted(address, notice_seconds)
        self.dispatcher.registry.changed.notify()

    async def drain(self, stop: Stop) -> None:
        """Open calls finish, or at the deadline are told to resume on another gateway."""
        await self._health.set(ready=False)
        if self._gate:
            _log.info("Draining %d calls", len(self._gate))
        self._gate.draining.set()
        async with stop.grace(min(_NOTICE_SECONDS, self._settings.drain_timeout)):
            await self._gate.emptied()
        if self._http:
            self._http.refuse_new_calls()
        closed = asyncio.ensure_future(self._public.stop(self._settings.drain_timeout + 10))
        async with stop.grace(self._settings.drain_timeout - _NOTICE_SECONDS):
            await self._gate.emptied()
        if self._gate:
            _log.info("Handing over %d calls", len(self._gate))
        await self._gate.cut_off()
        await asyncio.wait([closed], timeout=_FLUSH_SECONDS)  # A health watch would never end.


def advertised_address(settings: GatewaySettings, worker_port: int) -> str:
    host = settings.advertise_address or settings.host
    if settings.advertises_port:
        return host
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
        with contextlib.suppress(OSError):
            host = socket.gethostbyname(host)
    return rpc.join_address(host.strip("[]"), worker_port)


def shared_counts(settings: GatewaySettings, access: Access) -> SharedCounts | None:
    """For `serving`, in a gateway of several processes: the spool's, and two for each key."""
    processes = settings.gateway_processes
    return SharedCounts.create(processes, 1 + 2 * len(access.keys)) if processes > 1 else None


@contextlib.asynccontextmanager
async def serving(
    settings: GatewaySettings,
    access: Access,
    tokenizer_address: str,
    queue: Producer,
    trust: Trust = ANYONE,
    counts: SharedCounts | None = None,
) -> AsyncIterator[Gateway]:
    """Runs a gateway for as long as the block does. It starts as NOT_SERVING."""
    made_up, ticket = None if trust.configured else new_secret(), new_secret()
    queue.introduce(made_up, digest(ticket))
    of_workers = replace(trust, secret=made_up or trust.secret)
    new_count = counts.take if counts else Count
    sharing = rpc.Sharing.NONE
    if counts:
        sharing = rpc.Sharing.JOINS if counts.own else rpc.Sharing.OPENS
    spool = Spool(settings.spool_dir, settings.spool_mib << 20, new_count())
    recycling = rpc.recycling(settings.max_connection_age)
    public, port = rpc.listen(
        settings.host, settings.port, Trust(tls=access.tls), recycling, sharing
    )
    if isinstance(queue, EmbeddedQueue):  # Its workers are on this host.
        internal, worker_port = rpc.listen("127.0.0.1", settings.worker_port, of_workers)
        worker_address = rpc.join_address("127.0.0.1", worker_port)
        queue.add_to(internal)
    else:
        internal, worker_port = rpc.listen(settings.host, settings.worker_port, of_workers)
        worker_address = advertised_address(settings, worker_port)

    gate = Gate(Callers(access.keys, new_count), settings.write_timeout)
    tokenizers = Tokenizers(
        tokenizer_address, settings.queue_timeout, replace(trust, ticket=ticket)
    )
    dispatcher = Dispatcher(queue, worker_address, settings, gate.congested)
    catalog = Catalog(tokenizers, dispatcher, settings)
    scorer = Scorer(catalog, dispatcher, settings.max_backlog)
    pooler = Pooler(catalog, dispatcher, settings.max_backlog)
    generator = Generator(catalog, dispatcher)
    register(public, _SERVICE, GenerationService(gate, catalog, generator, scorer, pooler))
    recorder = Recorder(spool, settings.max_audio_hours)
    transcriber = Transcriber(catalog, dispatcher, recorder, settings.max_backlog)
    register(public, _SPEECH_SERVICE, TranscriptionService(gate, transcriber))
    register(public, status.SERVICE, status.StatusService(gate, catalog, dispatcher))
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(
        WorkerService(dispatcher, settings.worker_timeout), internal
    )
    health = Health([_SERVICE.full_name, _SPEECH_SERVICE.full_name, status.SERVICE.full_name])
    health.add_to(public)
    await health.set(ready=False)
    http = None
    if settings.http_port is not None:
        # Only now, since aiohttp and pydantic are needed for nothing else.
        from tokenloom_gateway.http import audio, pooling, server, text, tokens, uploads

        routes = text.TextRoutes(catalog, generator, settings.max_backlog).table
        routes |= pooling.PoolingRoutes(pooler).table
        routes |= tokens.TokenRoutes(catalog).table
        routes |= audio.AudioRoutes(transcriber, uploads.Uploads(spool)).table
        http = server.HttpServer(settings, gate, health, routes)
    address = rpc.join_address(settings.host, port)
    gateway = Gateway(
        address, worker_address, port, dispatcher, settings, tokenizers, health, gate, public, http
    )
    with contextlib.suppress(QueueError):  # Now, or the first internal calls would be refused.
        await queue.advertise(worker_address, _FIRST_ADVERTISED_SECONDS)
    await internal.start()
    await public.start()
    try:
        async with (
            vouching_on_this_host(ticket),
            health.on_own_port(settings.host, settings.health_port),
            http.listening(access.tls, sharing) if http else contextlib.nullcontext(),
            running(tokenizers.keep_listed(), dispatcher.run()),
        ):
            yield gateway
    finally:
        await public.stop(grace=None)
        await internal.stop(grace=None)
        await tokenizers.replicas.close()
        await dispatcher.close()
