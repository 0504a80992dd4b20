"""Reads the samples past a header's stated end, as a recorder that died leaves them.

FFmpeg drops them without a word. Tags, chunks and zeros may also follow the end, and are no audio.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from tokenloom.runtime.errors import RequestError, invalid
from tokenloom_gateway.speech.audio import headers, joins
from tokenloom_gateway.speech.audio.headers import Extent

_BLOCK_BYTES = 1 << 16
_MAX_AHEAD_BYTES = 8 << 20  # Room for a header with cover art.
with contextlib.suppress(ImportError):  # `make gpu-check` serves text on hosts without PyAV.
    import av

_TOLERATED_BYTES = 4096
_LARGEST_STRAY_CHUNK = 1 << 24  # Samples can spell a name, but hardly a small size after it too.
_MAX_TAGS = 1_000
_ID3V1_BYTES = 128
_APE_HEADER_BYTES = 32
_TO_THE_END = 1 << 62
_TEXT = re.compile(rb"LYRICSBEGIN|(?=.{0,63} )[\t\n\r -~]{64}", re.DOTALL)
_ASF_INDEXES = tuple(map(bytes.fromhex, ("90080033", "d329e2d6", "f803b1fe", "d03fb73c")))


class Reader:
    """Reads bytes in order, and can look ahead, from a file or a pipe."""

    def __init__(
        self, source: Any, offset: int = 0, watcher: Callable[[bytes], None] | None = None
    ) -> None:
        """The `watcher` is shown every byte as it comes from the source."""
        self.offset = offset
        self._source = source
        self._watcher = watcher
        self._ahead = bytearray()

    def peek_at(self, distance: int, count: int) -> bytes:
        """Waits for all of them. There are fewer only at the end, and none too far ahead."""
        if distance + count > _MAX_AHEAD_BYTES:
            return b""
        while len(self._ahead) < distance + count and self._fill():
            pass
        return bytes(self._ahead[distance : distance + count])

    def peek(self, count: int) -> bytes:
        """Waits for one byte only."""
        if not self._ahead:
            self._fill()
        return bytes(self._ahead[:count])

    def read(self, count: int) -> bytes:
        data = self.peek(count)
        del self._ahead[: len(data)]
        self.offset += len(data)
        return data

    def skip(self, count: int) -> None:
        while count > 0 and (data := self.read(min(count, _BLOCK_BYTES))):
            count -= len(data)

    def _fill(self) -> bool:
        data: bytes = self._source.read(_BLOCK_BYTES)
        self._ahead += data
        if self._watcher:
            self._watcher(data)
        return bool(data)


class UpTo:
    """A pipe that ends at the stated end, since FFmpeg would use up what follows."""

    def __init__(self, extent: Extent | None, reader: Reader) -> None:
        self._extent = extent
        self._reader = reader

    def read(self, count: int) -> bytes:
        extent, reader = self._extent, self._reader
        if extent and reader.offset == extent.end and _is_box(extent, reader):
            extent = self._extent = None
        return reader.read(min(count, extent.end - reader.offset) if extent else count)


def frames(
    reader: Reader, extent: Extent, stream: av.AudioStream
) -> Iterator[av.AudioFrame | None]:
    """`reader` is at the stated end, or as far past it as FFmpeg went."""
    if extent.syntax is headers.MP4 and (reader.offset > extent.end or _is_box(extent, reader)):
        return
    began, tags = reader.offset, 0
    while data := reader.peek(_BLOCK_BYTES):
        yield None
        if zeros := len(data) - len(data.lstrip(b"\0")):  # Padding, or room that was set aside.
            reader.skip(zeros)
        elif tags < _MAX_TAGS and (size := _tag_size(reader, extent)):
            tags += 1
            while size > 0 and (data := reader.read(min(size, _BLOCK_BYTES))):
                size -= len(data)
                yield None
        else:
            break
    if not reader.peek_at(_tolerated_bytes(extent), 1):
        return
    width = joins.sample_bytes(stream) * stream.codec_context.channels
    if tags or not width or extent.syntax in (headers.MP4, None):
        raise _goes_on()
    # The stated end may be inside a sample, and so may the first byte that is not zero.
    began += (extent.start - began) % width
    reader.skip(began - reader.offset)
    stream.codec_context.flush_buffers()  # It has been told that the audio is over.
    pending = b""
    for data in _restored(reader.offset - began, reader):
        pending += data
        if whole := len(pending) // width * width:
            yield from stream.codec_context.decode(av.Packet(pending[:whole]))
            pending = pending[whole:]


def _restored(zeros: int, reader: Reader) -> Iterator[bytes]:
    for left in range(zeros, 0, -_BLOCK_BYTES):
        yield bytes(min(left, _BLOCK_BYTES))
    while data := reader.read(_BLOCK_BYTES):
        yield data


def _is_box(extent: Extent, reader: Reader) -> bool:
    return extent.syntax is headers.MP4 and headers.MP4.parse(reader.peek_at(0, 16)) is not None


def _tolerated_bytes(extent: Extent) -> int:
    """Phones end a video with data of their own, in no box."""
    share = (extent.end - extent.start) // 10 if extent.syntax is headers.MP4 else 0
    return max(_TOLERATED_BYTES, share)


def _tag_size(reader: Reader, extent: Extent) -> int:
    """Of the tag or chunk that comes next, or 0."""
    head = reader.peek_at(0, 64)
    joins.check_start(head)
    if size := headers.id3_size(head):
        return size
    if head.startswith(b"APETAGEX"):
        return _APE_HEADER_BYTES + int.from_bytes(head[12:16], "little")
    if head.startswith(b"TAG"):
        return _ID3V1_BYTES
    if extent.syntax is None and head.startswith(_ASF_INDEXES):
        return int.from_bytes(head[16:24], "little")
    if extent.syntax not in (None, headers.MP4) and (size := _chunk_size(head, reader, extent)):
        return size
    return _TO_THE_END if _TEXT.match(head) else 0


def _chunk_size(head: bytes, reader: Reader, extent: Extent) -> int:
    if not (extent.syntax and (chunk := extent.syntax.parse(head))):
        return 0
    name, length, size = chunk
    if name in (b"data", b"SSND") and size > _TOLERATED_BYTES:
        raise _goes_on()
    if length <= size <= extent.file_end - reader.offset:
        return extent.file_end - reader.offset
    return size if length <= size < _LARGEST_STRAY_CHUNK else 0


def _goes_on() -> RequestError:
    return invalid(
        "the audio goes on past the length that its header states, as when a recording broke off "
        "or files are joined end to end; repair it, or send one file at a time"
    )
