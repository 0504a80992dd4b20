"""Sends a whole answer or a stream of events, as JSON in pieces so that none is held whole."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from aiohttp import web

from tokenloom.runtime.errors import RequestError
from tokenloom_gateway.admission.gate import Gate
from tokenloom_gateway.http.errors import HttpError

Pieces = Iterator[bytes]
Event = dict[str, Any]  # Its "type" is its name.
ErrorBody = Callable[[HttpError], dict[str, Any]]
_ITEMS_A_PIECE = 16
# In ASCII, since some readers of events take U+2028 and the like for the end of a line.
_ENCODER = json.JSONEncoder(separators=(",", ":"))
T = TypeVar("T")
JSON = "application/json"
_PIECE_BYTES = 1 << 18  # A large answer times out only if it stops moving.
_SILENCE_SECONDS = 60
_EVENTS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def to_json(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def json_array(values: Iterable[Any]) -> Pieces:
    rest, opening = iter(values), b"["
    while some := list(islice(rest, _ITEMS_A_PIECE)):
        yield opening + to_json(some)[1:-1]
        opening = b","
    yield b"]" if opening == b"," else b"[]"


def json_array_of(items: Iterable[Pieces]) -> Pieces:
    yield b"["
    for index, item in enumerate(items):
        yield b"," if index else b""
        yield from item
    yield b"]"


def json_object(members: Mapping[str, Any]) -> Pieces:
    """A value that is an iterator gives its own pieces. Those members come last."""
    lazy = {name: value for name, value in members.items() if hasattr(value, "__next__")}
    head = to_json({name: value for name, value in members.items() if name not in lazy})
    yield head[:-1]
    for index, (name, pieces) in enumerate(lazy.items()):
        yield b'%b"%b":' % (b"," if index or head != b"{}" else b"", name.encode())
        yield from pieces
    yield b"}"


async def in_time(read: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            return await read
    except TimeoutError:
        raise HttpError(408, f"the caller has sent nothing for {_SILENCE_SECONDS} s") from None


class Reply:
    def __init__(self, request: web.Request, gate: Gate, error_body: ErrorBody | None = None):
        """Without `error_body`, an error has OpenAI's shape."""
        self.response = web.StreamResponse()
        # Set for a stream of named events: how it ends if it fails.
        self.failure_events: Callable[[HttpError], Iterable[Event]] | None = None
        self._error_body = error_body
        self._request = request
        self._gate = gate
        self._turn = asyncio.Lock()
        self._between_events = False

    async def json(self, value: Any) -> None:
        await self.whole(to_json(value))

    async def whole(self, body: bytes, content_type: str = JSON) -> None:
        self.response.content_length = len(body)
        await self._write(body, {"Content-Type": content_type})

    async def whole_from(self, pieces: AsyncIterator[list[bytes]]) -> None:
        """JSON that is sent as it is written, once it has proved to be large."""
        rest = await self._write_from(pieces, b"", {"Content-Type": JSON})
        await (self._write(rest, {}) if self.response.prepared else self.whole(rest))

    async def event(self, data: bytes) -> None:
        """The status goes out with the first event, so that what fails before it has its own."""
        async with self._turn:
            await self._end_event(b"data: %b" % data)

    async def named_events(self, events: Iterable[Event]) -> None:
        lines = (b"event: %b\ndata: %b" % (each["type"].encode(), to_json(each)) for each in events)
        await self._end_event(b"\n\n".join(lines))

    async def event_from(self, pieces: AsyncIterator[list[bytes]]) -> None:
        async with self._turn:
            await self._end_event(await self._write_from(pieces, b"data: ", _EVENTS))

    async def fail(self, error: HttpError) -> None:
        try:
            if not self.response.prepared:
                self.response.set_status(error.status)
                self.response.headers.update(error.headers)
                await self.json(self._error_body(error) if self._error_body else error.body)
            elif self._between_events and self.failure_events:
                await self.named_events(self.failure_events(error))
            elif self._between_events:
                await self.event(to_json(error.body))
            else:
                self._hang_up()  # Half an answer is out, and must not pass for a whole one.
        except (RequestError, ConnectionError):
            pass  # The caller has gone.

    async def finish_and_hang_up(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self.response.write_eof()
        self._request.protocol.force_close()

    async def _end_event(self, rest: bytes) -> None:
        self._between_events = len(rest) < _PIECE_BYTES - 2  # One write is never cut in half.
        await self._write(rest + b"\n\n", _EVENTS)
        self._between_events = True

    async def _write_from(
        self, pieces: AsyncIterator[list[bytes]], start: bytes, headers: Mapping[str, str]
    ) -> bytes:
        """Returns the end, which it has not written."""
        waiting = bytearray(start)
        async for some in pieces:
            waiting += b"".join(some)
            if len(waiting) >= _PIECE_BYTES:
                self._between_events = False
                await self._write(bytes(waiting), headers)
                waiting.clear()
        return bytes(waiting)

    async def _write(self, data: bytes, headers: Mapping[str, str]) -> None:
        if not self.response.prepared:
            self.response.headers.update(headers)
            if self._gate.draining.is_set():
                self.response.force_close()  # So that the next request finds another gateway.
            await self.response.prepare(self._request)
        if self._request.method == "HEAD":
            return
        try:
            for start in range(0, len(data), _PIECE_BYTES):
                await self._gate.delivered(self.response.write(data[start : start + _PIECE_BYTES]))
        except RequestError:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        if transport := self._request.transport:
            transport.abort()
