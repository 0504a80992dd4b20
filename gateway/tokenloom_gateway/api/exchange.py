"""One Exchange call: many requests on one stream, each with exactly one last message."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import grpc

from tokenloom.runtime.errors import RequestError, invalid, overloaded, quoted
from tokenloom.runtime.tasks import Signal, running
from tokenloom.v1.generation_pb2 import ExchangeRequest, ExchangeResponse, GenerateRequest
from tokenloom_gateway.admission import capacity, limits, validation
from tokenloom_gateway.admission.gate import stopping
from tokenloom_gateway.generation.generator import Deltas
from tokenloom_gateway.telemetry import calls

_LONGEST_ECHOED_ID = 4096  # A longer one fails the stream, since refusals wait in memory.
_log = logging.getLogger(__name__)


class Exchange:
    def __init__(
        self,
        generate: Callable[[GenerateRequest], Deltas],
        write: Callable[[ExchangeResponse], Awaitable[None]],
    ):
        self._generate = generate
        self._write = write
        self._open: dict[str, asyncio.Task[ExchangeResponse]] = {}
        # One writer empties this, because cancelling a write would cancel the whole call.
        self._outbox: deque[tuple[ExchangeResponse, asyncio.Event | None]] = deque()
        self._queued = Signal()
        self._written = Signal()
        self._more_may_come = True

    async def run(self, requests: AsyncIterator[ExchangeRequest], draining: asyncio.Event) -> None:
        """Returns once the caller has stopped sending and every request has been answered."""
        try:
            async with running(self._write_outbox(), self._drain(draining)):
                async for request in requests:
                    self._handle(request)
                    while len(self._outbox) > 2 * limits.MAX_OPEN_REQUESTS:  # Nobody is reading.
                        await self._written.wait()
                self._more_may_come = False
                await self._answered()
        finally:
            for task in self._open.values():
                task.cancel()

    async def _drain(self, draining: asyncio.Event) -> None:
        await draining.wait()
        self._queue(ExchangeResponse(draining=True))
        await self._answered()
        if self._more_may_come:
            raise stopping()

    async def _answered(self) -> None:
        while self._open or self._outbox:
            await self._written.wait()

    def _handle(self, request: ExchangeRequest) -> None:
        limits.at_most("id", len(request.id), "characters", _LONGEST_ECHOED_ID)
        if request.HasField("cancel"):
            if request.id in self._open:
                self._open[request.id].cancel()
        elif request.id in self._open:
            raise invalid(f"id {quoted(request.id)} is already open on this stream")
        elif len(self._open) >= limits.MAX_OPEN_REQUESTS:
            full = f"this stream has {len(self._open)} open requests, which is the limit"
            self._queue(_refused(request.id, overloaded(full)))
        else:
            task = self._open[request.id] = asyncio.create_task(self._answer(request))
            # A callback, since a task that is cancelled before it starts runs none of its code.
            task.add_done_callback(partial(self._close, request.id))

    async def _answer(self, request: ExchangeRequest) -> ExchangeResponse:
        """Sends every message but the last, which it returns."""
        validation.check_known_fields(request)
        limits.at_most("id", len(request.id), "characters", limits.MAX_ID_CHARACTERS)
        if not request.HasField("generate"):
            raise invalid("the message has no action; set generate or cancel")
        seconds = request.timeout.seconds + request.timeout.nanos / 1e9
        if seconds < 0:
            raise invalid(f"timeout is {seconds:g} s; it must not be negative")
        calls.join_trace(request.traceparent)
        capacity.set_deadline(timeout := seconds if request.HasField("timeout") else None)
        async with (
            asyncio.timeout(timeout),
            contextlib.aclosing(self._generate(request.generate)) as deltas,
        ):
            while not (delta := await anext(deltas)).HasField("usage"):
                written = asyncio.Event()
                self._queue(ExchangeResponse(id=request.id, delta=delta), written)
                await written.wait()
        return ExchangeResponse(id=request.id, delta=delta, done=True)

    def _close(self, request_id: str, task: asyncio.Task[ExchangeResponse]) -> None:
        del self._open[request_id]
        try:
            last = task.result()
        except RequestError as error:
            last = _refused(request_id, error)
        except asyncio.CancelledError:
            last = _failed(request_id, grpc.StatusCode.CANCELLED, "cancelled by the caller")
        except TimeoutError:
            last = _failed(request_id, grpc.StatusCode.DEADLINE_EXCEEDED, "the timeout has passed")
        except Exception:
            _log.exception("A request failed unexpectedly")
            last = _failed(request_id, grpc.StatusCode.INTERNAL, "see the gateway's log")
        self._queue(last)

    def _queue(self, message: ExchangeResponse, written: asyncio.Event | None = None) -> None:
        self._outbox.append((message, written))
        self._queued.notify()

    async def _write_outbox(self) -> None:
        while True:
            while not self._outbox:
                await self._queued.wait()
            message, written = self._outbox[0]
            await self._write(message)
            self._outbox.popleft()
            if written:
                written.set()
            self._written.notify()


def _failed(request_id: str, code: grpc.StatusCode, message: str) -> ExchangeResponse:
    return _refused(request_id, RequestError(code, message))


def _refused(request_id: str, error: RequestError) -> ExchangeResponse:
    return ExchangeResponse(id=request_id, error=error.to_proto(), done=True)
