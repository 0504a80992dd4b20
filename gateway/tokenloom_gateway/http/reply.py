"""One call's traffic with its caller: a body in, and a whole answer or a stream of events out."""

import asyncio
import json
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

from aiohttp import web

from tokenloom.runtime.errors import RequestError
from tokenloom_gateway.gate import Gate
from tokenloom_gateway.http.errors import HttpError

T = TypeVar("T")
JSON = "application/json"
MAX_BODY_BYTES = 32 << 20  # The most text that a call may have, even with all of it escaped.
_PIECE_BYTES = 1 << 18  # A large answer times out only if it stops moving.
_SILENCE_SECONDS = 60


def to_json(value: Any) -> bytes:
    """In ASCII, since some readers of events take U+2028 and the like for the end of a line."""
    return json.dumps(value, separators=(",", ":")).encode()


async def in_time(read: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            return await read
    except TimeoutError:
        raise HttpError(408, f"the caller has sent nothing for {_SILENCE_SECONDS} s") from None


async def read_body(request: web.Request) -> bytearray:
    body = bytearray()
    while max(len(body), request.content_length or 0) <= MAX_BODY_BYTES:
        if not (chunk := await in_time(request.content.readany())):
            return body
        body += chunk
    raise HttpError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


class Reply:
    def __init__(self, request: web.Request, gate: Gate):
        self.response = web.StreamResponse()
        self._request = request
        self._gate = gate
        self._turn = asyncio.Lock()
        self._streaming = False

    async def json(self, value: Any) -> None:
        await self.whole(to_json(value))

    async def whole(self, body: bytes, content_type: str = JSON) -> None:
        self.response.content_length = len(body)
        await self._write(body, {"Content-Type": content_type})

    async def event(self, data: bytes) -> None:
        """The status goes out with the first event, so that what fails before it has its own."""
        async with self._turn:
            self._streaming = True
            headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
            await self._write(b"data: %b\n\n" % data, headers | {"X-Accel-Buffering": "no"})

    async def fail(self, error: HttpError) -> None:
        try:
            if not self.response.prepared:
                self.response.set_status(error.status)
                self.response.headers.update(error.headers)
                await self.json(error.body)
            elif self._streaming:
                await self.event(to_json(error.body))
            else:
                self._hang_up()  # Half an answer is out, and must not pass for a whole one.
        except (RequestError, ConnectionError):
            pass  # The caller has gone.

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
