"""The gateway's end of each worker's stream."""

import asyncio
import logging
from typing import Any

import grpc

from tokenloom.runtime.tasks import running
from tokenloom.v1 import worker_pb2, worker_pb2_grpc
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.registry import Worker

Context = grpc.aio.ServicerContext[worker_pb2.AttachRequest, worker_pb2.AttachResponse]
_log = logging.getLogger(__name__)


class WorkerService(worker_pb2_grpc.WorkerServiceServicer):
    def __init__(self, dispatcher: Dispatcher, silence_seconds: float):
        self._dispatcher = dispatcher
        self._silence_seconds = silence_seconds

    async def Attach(self, request_iterator: Any, context: Context) -> None:  # type: ignore[override]
        first = await self._read(context)
        if not first or not first.hello.fingerprint:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first message must be Hello")
        worker = Worker(first.hello)
        self._dispatcher.join(worker)
        _log.info("A worker for %s joined on %s", first.hello.model, first.hello.backend)
        try:
            async with running(self._send_cancels(worker, context)):
                while message := await self._read(context):
                    match message.WhichOneof("message"):
                        case "claim":
                            self._dispatcher.claim(worker, message.claim.attempts)
                        case "step":
                            self._dispatcher.step(worker, message.step)
                        case "reject":
                            self._dispatcher.reject(worker, message.reject)
        finally:
            self._dispatcher.leave(worker)
            _log.info("A worker for %s left", first.hello.model)

    async def _read(self, context: Context) -> worker_pb2.AttachRequest | None:
        """None once the stream has ended, or its engine has gone silent."""
        try:
            async with asyncio.timeout(self._silence_seconds):
                message = await context.read()
        except TimeoutError:
            _log.warning("A worker sent nothing for %g s", self._silence_seconds)
            return None
        return message if isinstance(message, worker_pb2.AttachRequest) else None

    async def _send_cancels(self, worker: Worker, context: Context) -> None:
        while True:
            attempts = [await worker.cancels.get()]
            attempts += (worker.cancels.get_nowait() for _ in range(worker.cancels.qsize()))
            await context.write(worker_pb2.AttachResponse(cancel=attempts))
