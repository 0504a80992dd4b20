"""The queue without Redis: one gateway holds it in memory and workers pop over gRPC."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import grpc

from tokenloom.runtime.queue import QueueError
from tokenloom.runtime.rpc import internal_channel
from tokenloom.runtime.tasks import Signal
from tokenloom.runtime.trust import ANYONE, Trust
from tokenloom.v1 import worker_pb2, worker_pb2_grpc


class EmbeddedQueue(worker_pb2_grpc.QueueServiceServicer):
    """The gateway's side. Serve it on the port that workers attach to."""

    def __init__(self) -> None:
        self._lists: defaultdict[str, deque[bytes]] = defaultdict(deque)
        self._pushed = Signal()

    def add_to(self, server: grpc.aio.Server) -> None:
        worker_pb2_grpc.add_QueueServiceServicer_to_server(self, server)

    def introduce(self, secret: str | None, ticket_digest: str) -> None:
        """Workers are started with the secret."""

    async def advertise(self, address: str, seconds: float) -> None:
        """Workers are started with the one gateway's address."""

    async def push(self, fingerprint: str, batch: bytes) -> None:
        self._lists[fingerprint].append(batch)
        self._pushed.notify()

    async def holds(self, fingerprint: str, batch: bytes) -> bool:
        return batch in self._lists[fingerprint]

    async def remove(self, fingerprint: str, batch: bytes) -> None:
        with contextlib.suppress(ValueError):
            self._lists[fingerprint].remove(batch)

    async def update_slots(self, writes: Mapping[int, int], reads: Sequence[int]) -> list[int]:
        """There is no other gateway to tell."""
        return [0] * len(reads)

    async def close(self) -> None:
        self._lists.clear()

    async def Pop(self, request: worker_pb2.PopRequest, context: Any) -> worker_pb2.PopResponse:
        try:
            async with asyncio.timeout(request.wait_seconds):
                while not self._lists.get(request.fingerprint):
                    await self._pushed.wait()
        except TimeoutError:
            return worker_pb2.PopResponse()
        return worker_pb2.PopResponse(batch=self._lists[request.fingerprint].popleft())


class EmbeddedQueueClient:
    """A worker's side."""

    def __init__(self, address: str, trust: Trust = ANYONE):
        self._address = address
        self._metadata = trust.metadata
        self._channel = internal_channel(address, trust)
        self._stub = worker_pb2_grpc.QueueServiceStub(self._channel)

    async def gateways(self) -> set[str]:
        return {self._address}

    async def secret_of(self, address: str) -> str | None:
        return None

    async def pop(self, fingerprint: str, wait_seconds: float) -> bytes | None:
        request = worker_pb2.PopRequest(fingerprint=fingerprint, wait_seconds=wait_seconds)
        try:
            response = await self._stub.Pop(
                request, timeout=wait_seconds + 3, metadata=self._metadata
            )
        except grpc.aio.AioRpcError as error:
            raise QueueError(f"cannot reach the gateway at {self._address}") from error
        return response.batch if response.HasField("batch") else None

    async def close(self) -> None:
        await self._channel.close()
