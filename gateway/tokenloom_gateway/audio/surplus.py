"""Tells a WAV or AIFF that goes on past its stated length. FFmpeg drops the rest without a word."""

from typing import Any, BinaryIO

from tokenloom.runtime.errors import invalid
from tokenloom_gateway.audio import truncation

_TOLERATED_BYTES = 4096
_HEAD_BYTES = 1 << 16
_TAGS = (b"ID3", b"TAG", b"\0\0\0\0")  # Or the room that a recorder had set aside.


def _check(following: bytes, count: int) -> None:
    """Takes the first four of the bytes after the stated end, and how many there are."""
    is_chunk = truncation.is_chunk_name(following) and following not in (b"RIFF", b"FORM")
    if count > _TOLERATED_BYTES and not (is_chunk or following.startswith(_TAGS)):
        raise invalid(
            "the audio goes on past the length that its header states, as when files are joined "
            "end to end; send one file at a time, or raw PCM"
        )


def check_file(file: BinaryIO) -> None:
    read = truncation.reader(file)
    if end := truncation.stated_end(read):
        _check(read(end, 4), file.seek(0, 2) - end)


class CheckedPipe:
    """Makes the same check as the bytes pass. PyAV raises what `read` does."""

    def __init__(self, pipe: Any):
        self._pipe = pipe
        self._head = self._following = b""
        self._count = self._end = 0

    def read(self, count: int) -> bytes:
        data: bytes = self._pipe.read(count)
        if not self._end and self._count < _HEAD_BYTES:
            self._head += data
            self._end = truncation.stated_end(lambda at, size: self._head[at : at + size])
        if self._end:
            start = max(self._end - self._count, 0)
            self._following += data[start : start + 4 - len(self._following)]
            _check(self._following, self._count + len(data) - self._end)
        self._count += len(data)
        return data

    def finish(self) -> None:
        """FFmpeg may stop at the stated end, and not read what follows."""
        while self._end and self.read(_HEAD_BYTES):
            pass
