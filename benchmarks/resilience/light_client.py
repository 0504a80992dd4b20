"""Reads many GenerateStream calls over bare HTTP/2.

grpc.aio takes as long to read a message as a gateway does to write one, so with few cores it would
be what is measured.
"""

import asyncio
import struct
import time
from collections import Counter
from collections.abc import Callable
from typing import cast

from tokenloom.v1.generation_pb2 import GenerateRequest, GenerateResponse

_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW = 0, 1, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_WINDOW_BYTES = 2**30
_FRAME = struct.Struct(">IBI")  # Length and type, flags, stream.
_CALL = b"".join(
    b"\0" + len(name).to_bytes() + name + len(value).to_bytes() + value
    for name, value in {
        b":method": b"POST",
        b":scheme": b"http",
        b":path": b"/tokenloom.v1.GenerationService/GenerateStream",
        b":authority": b"localhost",
        b"content-type": b"application/grpc",
        b"te": b"trailers",
    }.items()
)


def _frame(kind: int, flags: int, stream: int, body: bytes) -> bytes:
    return _FRAME.pack(len(body) << 8 | kind, flags, stream) + body


class LightClient(asyncio.Protocol):
    """Keeps so many calls open, and counts their tokens, messages, and whole or failed answers."""

    def __init__(self, calls: int, request: Callable[[], GenerateRequest], counts: Counter[str]):
        self._calls, self._request, self._counts = calls, request, counts
        self._unread, self._last_stream = b"", -1
        self._partial: dict[int, bytes] = {}
        self._unheard: dict[int, float] = {}  # When each call was made that has no message yet.
        self._answered: set[int] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write = cast(asyncio.Transport, transport).write
        self._write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._write(_frame(_SETTINGS, 0, 0, struct.pack(">HI", 4, _WINDOW_BYTES)))
        self._write(_frame(_WINDOW, 0, 0, _WINDOW_BYTES.to_bytes(4)))
        for _ in range(self._calls):
            self._call()

    def data_received(self, data: bytes) -> None:
        data, at = self._unread + data, 0
        while at + _FRAME.size <= len(data):
            head, flags, stream = _FRAME.unpack_from(data, at)
            if (end := at + _FRAME.size + (head >> 8)) > len(data):
                break
            kind, body, at = head & 255, data[at + _FRAME.size : end], end
            if kind == _DATA:
                self._read(stream, self._partial.pop(stream, b"") + body)
            elif kind == _HEADERS and flags & _END_STREAM:
                self._counts["answers" if stream in self._answered else "failures"] += 1
                self._answered.discard(stream)
                self._call()
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                self._write(_frame(kind, _ACK, 0, body if kind == _PING else b""))
        self._unread = data[at:]

    def _call(self) -> None:
        self._last_stream += 2
        self._unheard[self._last_stream] = time.monotonic()
        message = self._request().SerializeToString()
        body = b"\0" + len(message).to_bytes(4) + message
        self._write(
            _frame(_HEADERS, _END_HEADERS, self._last_stream, _CALL)
            + _frame(_DATA, _END_STREAM, self._last_stream, body)
        )

    def _read(self, stream: int, data: bytes) -> None:
        while len(data) >= 5 and len(data) >= (end := 5 + int.from_bytes(data[1:5])):
            delta, data = GenerateResponse.FromString(data[5:end]), data[end:]
            self._counts["tokens"] += len(delta.outputs[0].token_ids)
            self._counts["messages"] += 1
            if made := self._unheard.pop(stream, None):
                self._counts.update(begun=1, waited_ms=round(1000 * (time.monotonic() - made)))
            if delta.HasField("usage"):
                self._answered.add(stream)
        if data:
            self._partial[stream] = data
