"""Audio that is read by offset, so that a call which breaks can send it again.

A read gives None at the end. A live source's empty chunk is passed on, since it keeps a call open.
"""

import asyncio
import contextlib
import io
import os
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import BinaryIO

Audio = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO
CHUNK_BYTES = 256 << 10


class FileSource:
    def __init__(self, file: BinaryIO):
        self._file = file
        # A slow pipe could take longer to fill a chunk than a gateway waits for one.
        self._read: Callable[[int], bytes] = getattr(file, "read1", file.read)
        self._origin = file.tell() if file.seekable() else None
        self._lock = threading.Lock()  # A broken call's thread may still be reading.
        self.rewinds = self._origin is not None

    def read(self, offset: int) -> bytes | None:
        with self._lock:
            if self._origin is not None:
                self._file.seek(self._origin + offset)
            return self._read(CHUNK_BYTES) or None

    async def read_async(self, offset: int) -> bytes | None:
        return await asyncio.to_thread(self.read, offset)


@contextlib.contextmanager
def file_source(audio: Audio) -> Iterator[FileSource]:
    if isinstance(audio, str | os.PathLike):
        with open(audio, "rb") as file:
            yield FileSource(file)
    elif isinstance(audio, bytes | bytearray | memoryview):
        yield FileSource(io.BytesIO(audio))
    elif hasattr(audio, "read") and not isinstance(audio, io.TextIOBase):
        yield FileSource(audio)
    else:
        raise TypeError(f"expected a path, bytes or a binary file, not {type(audio).__name__}")


class BufferedSource:
    """The part of a live stream that may yet be wanted."""

    def __init__(self, chunks: object):
        if isinstance(chunks, str | bytes | bytearray):
            raise TypeError(f"expected an iterable of chunks, not {type(chunks).__name__}")
        self._data = bytearray()
        self._offset = 0
        self._ended = False
        self._keeps = True
        self._guard = threading.Lock()

    def forget_before(self, offset: int) -> None:
        with self._guard:
            count = min(max(offset - self._offset, 0), len(self._data))
            del self._data[:count]
            self._offset += count

    def keep_nothing(self) -> None:
        self._keeps = False

    def _add(self, chunk: bytes | None) -> None:
        with self._guard:
            self._ended = chunk is None
            self._data += b"" if chunk is None else memoryview(chunk).tobytes()

    def _at(self, offset: int) -> bytes | None:
        if not self._keeps:
            self.forget_before(offset)
        with self._guard:
            start = max(offset - self._offset, 0)
            data = bytes(self._data[start : start + CHUNK_BYTES])
            return None if self._ended and not data else data


class LiveSource(BufferedSource):
    def __init__(self, chunks: Iterable[bytes]):
        super().__init__(chunks)
        self._chunks = iter(chunks)
        self._pulling = threading.Lock()  # A broken call's thread may still wait for a chunk.

    def read(self, offset: int) -> bytes | None:
        if self._at(offset) == b"":
            with self._pulling:
                if self._at(offset) == b"":
                    self._add(next(self._chunks, None))
        return self._at(offset)


class AsyncLiveSource(BufferedSource):
    def __init__(self, chunks: AsyncIterable[bytes]):
        super().__init__(chunks)
        self._chunks = aiter(chunks)
        self._pulling: asyncio.Task[None] | None = None

    async def read_async(self, offset: int) -> bytes | None:
        if self._at(offset) == b"":
            if not self._pulling or self._pulling.done():
                self._pulling = asyncio.create_task(self._pull())
            await asyncio.shield(self._pulling)  # Or a broken call would end the caller's stream.
        return self._at(offset)

    def close(self) -> None:
        if self._pulling:
            self._pulling.cancel()

    async def _pull(self) -> None:
        self._add(await anext(self._chunks, None))
