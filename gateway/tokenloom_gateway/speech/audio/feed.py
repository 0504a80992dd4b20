"""Decodes live audio as it comes, and holds the samples that have no final text yet."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncIterator, Iterator

from tokenloom.runtime.tasks import Signal, running
from tokenloom.v1.transcription_pb2 import RawPcm
from tokenloom_gateway.speech.audio.ffmpeg import decode_stream
from tokenloom_gateway.speech.audio.samples import RATE, SAMPLE_BYTES, Samples, from_bytes
from tokenloom_gateway.speech.audio.spool import CallThread

_HELD_SAMPLES = 60 * RATE  # A caller that is further ahead waits, by gRPC's flow control.


class Feed:
    def __init__(self) -> None:
        self.ended = False
        self._held = bytearray()
        self._error: Exception | None = None
        self._changed = Signal()

    def __len__(self) -> int:
        return len(self._held) // SAMPLE_BYTES

    def read(self, start: int, count: int) -> Samples:
        return from_bytes(bytes(self._held[start * SAMPLE_BYTES : (start + count) * SAMPLE_BYTES]))

    def drop(self, count: int) -> None:
        del self._held[: count * SAMPLE_BYTES]
        self._changed.notify()

    async def wait_for_more_than(self, count: int) -> None:
        """Also returns once no more will come."""
        while len(self) <= count and not self.ended:
            if self._error:
                raise self._error
            await self._changed.wait()

    @contextlib.contextmanager
    def filled_from(
        self, chunks: AsyncIterator[bytes], pcm: RawPcm | None, start: float = 0.0
    ) -> Iterator[None]:
        task = asyncio.create_task(self._fill(chunks, pcm, start))
        try:
            yield
        finally:
            task.cancel()

    async def _fill(self, chunks: AsyncIterator[bytes], pcm: RawPcm | None, start: float) -> None:
        pipe = _Pipe()
        try:
            with CallThread() as thread, contextlib.closing(pipe):
                blocks = decode_stream(pipe, pcm, start)
                thread.clean_up.callback(blocks.close)
                async with running(pipe.fill(chunks)):
                    while (block := await thread.run(lambda: next(blocks, None))) is not None:
                        self._held += block
                        self._changed.notify()
                        while len(self) > _HELD_SAMPLES:
                            await self._changed.wait()
            self.ended = True
        except Exception as error:
            self._error = error
        self._changed.notify()


class _Pipe:
    """What FFmpeg reads from its thread. It takes the next chunk once this one is used up."""

    def __init__(self) -> None:
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()  # An empty one is the end.
        self._rest: memoryview | None = None
        self._taken = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    async def fill(self, chunks: AsyncIterator[bytes]) -> None:
        async for chunk in chunks:
            if chunk:
                self._taken.clear()
                self._chunks.put(chunk)
                await self._taken.wait()
        self.close()

    def close(self) -> None:
        self._chunks.put(b"")

    def peek(self, count: int) -> bytes:
        if self._rest is None:
            self._rest = memoryview(self._chunks.get())
            if self._rest:
                self._loop.call_soon_threadsafe(self._taken.set)
        return bytes(self._rest[:count])

    def read(self, count: int) -> bytes:
        if (data := self.peek(count)) and self._rest:
            self._rest = self._rest[len(data) :] or None
        return data
