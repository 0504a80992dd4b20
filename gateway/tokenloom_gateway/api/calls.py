"""Takes a gRPC call through the gate, and gives it the status of a RequestError raised inside."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from tokenloom.runtime.errors import RequestError
from tokenloom_gateway.admission import capacity, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.gate import Gate
from tokenloom_gateway.telemetry import calls

Context = grpc.aio.ServicerContext[Any, Any]

_HEADERS_SECONDS = 1.0


@contextlib.asynccontextmanager
async def call(
    gate: Gate, context: Context, request: Message | None = None
) -> AsyncIterator[Caller]:
    headers = {name: value for name, value in context.invocation_metadata() or ()}  # noqa: C416
    capacity.set_deadline(context.time_remaining())
    this = calls.Call(str(headers.get("traceparent", "")))
    context.set_trailing_metadata(trailers := ((calls.ID_HEADER, this.id),))
    try:
        with calls.observed(this):
            authorization = str(headers.get("authorization", ""))
            async with gate.admitted(authorization, context.peer()) as caller:
                if request:
                    validation.check_known_fields(request)
                yield caller
    except RequestError as error:
        # Every gRPC library's retry policy obeys this trailer. Below zero means not to retry.
        wait = -1 if error.retry_after is None else round(error.retry_after * 1000)
        pushback = ("grpc-retry-pushback-ms", str(wait))
        await context.abort(error.code, str(error), (*trailers, pushback))


def writer(gate: Gate, context: Context) -> Callable[[Message], Awaitable[None]]:
    """Writes a stream's messages, but does not wait for a caller that has stopped reading."""
    begun = False

    async def write_first(message: Message) -> None:
        nonlocal begun
        # Apart, since gRPC can send no status after giving up a write that has the headers.
        await _send_headers(context)
        begun = True
        await write(message)

    def write(message: Message) -> Awaitable[None]:
        return gate.delivered(context.write(message)) if begun else write_first(message)

    return write


async def write_all(gate: Gate, context: Context, deltas: AsyncGenerator[Message, None]) -> None:
    write = writer(gate, context)
    async with contextlib.aclosing(deltas):
        async for delta in deltas:
            await write(delta)


async def _send_headers(context: Context) -> None:
    """A cancellation waits for this, or gRPC would try to send them again with the status."""
    sending = asyncio.ensure_future(context.send_initial_metadata(()))
    try:
        await asyncio.shield(sending)
    except asyncio.CancelledError:
        await asyncio.wait([sending], timeout=_HEADERS_SECONDS)
        raise
