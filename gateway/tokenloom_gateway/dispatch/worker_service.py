"""The gateway's end of each worker's stream."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from tokenloom.runtime.tasks import running
from tokenloom.v1 import worker_pb2_grpc
from tokenloom.v1.worker_pb2 import AttachRequest, AttachResponse
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.registry import STEPS_AHEAD, Worker

Context = grpc.aio.ServicerContext[AttachRequest, AttachResponse]
_TICK_SECONDS = 0.25
_STALLED_SECONDS = 1.0  # A worker writes about twice a second.
_HEARTBEAT_SECONDS = 1.0
_PACED_SECONDS = 0.125
_log = logging.getLogger(__name__)


class _Silence:
    """Counted in ticks, so that a gateway which was itself held up does not blame its workers."""

    def __init__(self, limit: float):
        self.seconds = 0.0
        self.on_stall: Callable[[], None] = lambda: None
        self._limit = limit

    async def watch(self) -> None:
        while self.seconds < self._limit:
            await asyncio.sleep(_TICK_SECONDS)
            self.seconds += _TICK_SECONDS
            if self.seconds > _STALLED_SECONDS:
                self.on_stall()
        raise TimeoutError


class WorkerService(worker_pb2_grpc.WorkerServiceServicer):
    def __init__(self, dispatcher: Dispatcher, silence_seconds: float):
        self._dispatcher = dispatcher
        self._silence_seconds = silence_seconds

    async def Attach(self, request_iterator: Any, context: Context) -> None:  # type: ignore[override]
        silence = _Silence(self._silence_seconds)
        try:
            async with running(silence.watch()):
                first = await context.read()
                if isinstance(first, AttachRequest) and first.hello.fingerprint:
                    await self._serve(Worker(first.hello), context, silence)
                    return
        except TimeoutError:
            _log.warning("A worker sent nothing for %g s", self._silence_seconds)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this worker was silent for too long")
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first message must be Hello")

    async def _serve(self, worker: Worker, context: Context, silence: _Silence) -> None:
        self._dispatcher.join(worker)
        _log.info("A worker for %s joined on %s", worker.hello.model, worker.hello.backend)
        silence.on_stall, clean = partial(self._dispatcher.note_silence, worker), False
        try:
            async with running(self._keep_writing(worker, context)):
                while not clean and isinstance(message := await context.read(), AttachRequest):
                    silence.seconds, worker.silent = 0.0, False
                    match message.WhichOneof("message"):
                        case "claim":
                            self._dispatcher.claim(worker, message.claim.attempts)
                        case "step":
                            worker.count_step()
                            self._dispatcher.step(worker, message.step)
                        case "reject":
                            self._dispatcher.reject(worker, message.reject)
                        case "load":
                            worker.note_load(message.load)
                        case "room":
                            self._dispatcher.note_room(worker, message.room)
                        case "leave":
                            self._dispatcher.retire(worker)
                            clean = message.leave.now
        finally:
            lost = worker.claims and not clean
            _log.log(
                logging.WARNING if lost else logging.INFO,
                "A worker for %s %s with %d rows",
                *(worker.hello.model, "was lost" if lost else "left", len(worker.claims)),
            )
            self._dispatcher.leave(worker, clean)

    async def _keep_writing(self, worker: Worker, context: Context) -> None:
        """A worker takes batches only while it hears from a gateway.

        A gateway that is behind would join the worker's steps anyway, so it has the worker do that.
        """
        loop = asyncio.get_running_loop()
        with contextlib.suppress(
            grpc.aio.InternalError
        ):  # The stream has ended; the reader sees it.
            while True:
                paced = bool(worker.claims) and self._dispatcher.behind
                allowed = worker.steps_read + (1 if paced else STEPS_AHEAD)
                cancels = worker.take_cancels()
                await context.write(AttachResponse(cancel=cancels, steps_allowed=allowed))
                seconds = _PACED_SECONDS if paced else _HEARTBEAT_SECONDS
                timer = loop.call_later(seconds, worker.has_news.set)
                await worker.has_news.wait()
                timer.cancel()
