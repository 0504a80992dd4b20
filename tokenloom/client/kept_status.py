"""Keeps the status that a gateway gave to an asyncio call which was still sending.

grpc.aio replaces that status with INTERNAL when the write in flight then fails. It runs the call's
done callbacks in between.
"""

import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any

import grpc


def _now(finished: Coroutine[Any, Any, Any]) -> Any:
    """Awaiting would be too late, and a call that is done has these at hand."""
    try:
        finished.send(None)
    except StopIteration as end:
        return end.value
    return None


@contextlib.contextmanager
def kept_status(call: Any) -> Iterator[None]:
    """Enter it before anything is awaited."""
    statuses: list[grpc.aio.AioRpcError] = []

    def keep(_: object) -> None:
        parts = call.code(), call.initial_metadata(), call.trailing_metadata(), call.details()
        statuses.append(grpc.aio.AioRpcError(*map(_now, parts)))

    call.add_done_callback(keep)
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if not statuses or statuses[0].code() is not grpc.StatusCode.OK:
            raise (statuses or [error])[0] from None
