"""A worker's stream to one gateway."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

import grpc

from tokenloom.runtime.rpc import internal_channel
from tokenloom.runtime.tasks import running
from tokenloom.v1 import worker_pb2, worker_pb2_grpc
from tokenloom_model.scheduling.rows import Row

_OUTBOX_MESSAGES = 4096


class Link:
    """Messages may be sent at once; they wait in the outbox until the stream is up."""

    def __init__(
        self,
        address: str,
        hello: worker_pb2.Hello,
        on_cancel: Callable[["Link", Iterable[int]], None],
        on_close: Callable[["Link"], None],
    ):
        self.address = address
        self.rows: dict[int, Row] = {}  # What is claimed over this stream, by attempt.
        self.last_sent = 0.0
        self.failure = ""
        self._on_cancel = on_cancel
        self._outbox: asyncio.Queue[worker_pb2.AttachRequest] = asyncio.Queue(_OUTBOX_MESSAGES)
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: on_close(self))
        self.send(worker_pb2.AttachRequest(hello=hello))

    def send(self, message: worker_pb2.AttachRequest) -> None:
        self.last_sent = time.monotonic()
        try:
            self._outbox.put_nowait(message)
        except asyncio.QueueFull:
            self.failure = "it has stopped reading"
            self.task.cancel()

    async def _run(self) -> None:
        async with internal_channel(self.address) as channel:
            call = worker_pb2_grpc.WorkerServiceStub(channel).Attach()
            try:
                async with running(self._write(call)):
                    async for message in call:
                        self._on_cancel(self, message.cancel)
            except grpc.aio.AioRpcError as error:
                self.failure = error.details() or error.code().name

    async def _write(
        self, call: "grpc.aio.StreamStreamCall[worker_pb2.AttachRequest, worker_pb2.AttachResponse]"
    ) -> None:
        # When the stream ends, the reader is told why.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await call.write(await self._outbox.get())
