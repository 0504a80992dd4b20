"""Reads a JSON body at a cost that is known before it is parsed."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from aiohttp import web

from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.slices import give_way, in_thread
from tokenloom_gateway.http.errors import HttpError
from tokenloom_gateway.http.fields import shown
from tokenloom_gateway.http.reply import in_time

T = TypeVar("T")
MAX_BODY_BYTES = 32 << 20  # The most text that a call may have, even with all of it escaped.
_CHUNK_BYTES = 64 << 10
_LIGHT_BYTES, _LIGHT_VALUES = 256 << 10, 4096  # Read in a few milliseconds, so in no thread.
_HELD_A_BYTE = 2


class ValueCounter:
    """Counts what a JSON text holds as it arrives, with no step for each value."""

    def __init__(self) -> None:
        self.values = 1
        self._openings = self._quotes = 0
        self._escape = b""

    @property
    def fields(self) -> int:
        """Strings, arrays and objects."""
        return self._openings + (self._quotes + 1) // 2

    def add(self, chunk: bytes) -> None:
        text = (self._escape + chunk).replace(b"\\\\", b"")
        self._escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.replace(b'\\"', b"").split(b'"')
        outside = b"".join(pieces[self._quotes % 2 :: 2])
        self._quotes += len(pieces) - 1
        self._openings += outside.count(b"[") + outside.count(b"{")
        self.values += outside.count(b",")


async def read_json(
    request: web.Request, caller: Caller, read: Callable[[dict[str, Any]], T], token_ids: int = 0
) -> T:
    """Gives what `read` makes of the body, perhaps in a thread. It may hold that many ids."""
    with caller.keeping() as keep:
        body, counts = bytearray(), ValueCounter()
        async for chunk in _chunks(request, caller):
            keep(len(chunk) * _HELD_A_BYTE)
            counts.add(chunk)
            _check(counts, limits.MAX_CALL_FIELDS + token_ids)
            body.extend(chunk)
        if len(body) <= _LIGHT_BYTES and counts.values + counts.fields <= _LIGHT_VALUES:
            return read(_parse(body))
        return await in_thread(lambda: read(_parse(body)), caller)


async def _chunks(request: web.Request, caller: Caller) -> AsyncIterator[bytes]:
    size = 0
    while max(size, request.content_length or 0) <= MAX_BODY_BYTES:
        if not (chunk := await in_time(request.content.read(_CHUNK_BYTES))):
            return
        yield chunk
        if (size := size + len(chunk)) > _CHUNK_BYTES:
            await give_way(caller)
    raise HttpError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def _check(counts: ValueCounter, values: int) -> None:
    if counts.fields > limits.MAX_CALL_FIELDS:
        problem = f"{limits.MAX_CALL_FIELDS} strings, arrays and objects"
    elif counts.values > values:
        problem = f"{values} values"
    else:
        return
    raise HttpError(400, f"the body is over the limit of {problem}")


def _integer(digits: str) -> int:
    """In Python, like `_number`, so that the parser lets other threads run."""
    return int(digits)


def _number(digits: str) -> float:
    return float(digits)


def _parse(body: bytearray) -> dict[str, Any]:
    try:
        members: Any = json.loads(body.decode("utf-8-sig"), parse_int=_integer, parse_float=_number)
    except RecursionError:
        raise HttpError(400, "the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise HttpError(400, f"the body is not JSON: {error}") from None
    if not isinstance(members, dict):
        raise HttpError(400, f"the body is {shown(members)}; it must be a JSON object")
    return members
