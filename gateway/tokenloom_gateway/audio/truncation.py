"""Tells a file that was cut short from one that is whole. FFmpeg reads either without a word."""

import io
from collections.abc import Callable
from typing import BinaryIO, Literal

Read = Callable[[int, int], bytes]  # That many bytes at an offset, or fewer at the end.

_UNKNOWN_SIZE = 0x7F00_0000  # A program that writes to a pipe claims about this much, or more.
_HEADER_BYTES = 64  # Some recorders count their header into the size of the samples.
_MAX_PARTS = 100_000  # Chunks or boxes to walk.
_LARGEST_OGG_PAGE = 65_307
_MEDIA_BOXES = (b"moov", b"moof", b"mdat")
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def reader(file: BinaryIO) -> Read:
    def read(offset: int, count: int) -> bytes:
        position = file.tell()
        file.seek(offset)
        data = file.read(count)
        file.seek(position)
        return data

    return read


def missing_bytes(file: BinaryIO) -> int:
    """How many more bytes the file's own structure promises, at least."""
    size, read = file.seek(0, io.SEEK_END), reader(file)
    file.seek(0)
    head = read(0, 12)
    if samples := _samples_chunk(read):
        start, length = samples
        end = start + max(length - _HEADER_BYTES, 0) if length < _UNKNOWN_SIZE else 0
    elif head.startswith(b"RF64"):
        end = int.from_bytes(read(20, 8), "little", signed=True)
    elif head[4:8] == b"ftyp":
        end = _boxes_end(read, size)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        end = _segment_end(read)
    elif head.startswith(b"OggS"):
        end = _last_page_end(read, size)
    else:
        end = 0
    return max(end - size, 0)


def states_its_duration(file: BinaryIO, format_name: str, tracks: int) -> bool:
    """Whether the duration that FFmpeg reports is the audio's own, from a header."""
    if format_name == "matroska,webm":
        return tracks == 1
    if format_name != "mp3":
        return format_name in ("flac", "au", "caf")
    read, first_frame = reader(file), 0
    if (tag := read(0, 10)).startswith(b"ID3"):
        first_frame = 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1]))
    return any(mark in read(first_frame, 48) for mark in (b"Xing", b"Info", b"VBRI"))


def stated_end(read: Read) -> int:
    """Of a WAV or AIFF file. 0 for any other, and for one that states no length."""
    start, length = _samples_chunk(read) or (0, 0)
    if not 0 < length < _UNKNOWN_SIZE:
        return 0
    whole = int.from_bytes(read(4, 4), "little" if read(0, 4) == b"RIFF" else "big")
    return max(start + length, 8 + whole if whole < _UNKNOWN_SIZE else 0)


def is_chunk_name(name: bytes) -> bool:
    return name.isascii() and name.decode().isprintable()


def _samples_chunk(read: Read) -> tuple[int, int] | None:
    head = read(0, 12)
    if head.startswith(b"RIFF") and head[8:] == b"WAVE":
        return _find_chunk(read, b"data", "little")
    if head.startswith(b"FORM") and head[8:11] == b"AIF":
        return _find_chunk(read, b"SSND", "big")
    return None


def _find_chunk(read: Read, name: bytes, order: Literal["little", "big"]) -> tuple[int, int]:
    """Where its contents start, and their length: none, if the file ends before its header does."""
    offset = 12
    for _ in range(_MAX_PARTS):
        if len(header := read(offset, 8)) < 8:
            return offset + 8, 0
        size = int.from_bytes(header[4:], order)
        if header.startswith(name):
            return offset + 8, size
        if not is_chunk_name(header[:4]):
            break  # Some writers leave out the padding, which FFmpeg can put up with.
        offset += 8 + size + size % 2
    return 0, 0


def _boxes_end(read: Read, file_size: int) -> int:
    """Of the last box that matters. Phones and taggers put other things after it."""
    offset = end = 0
    for _ in range(_MAX_PARTS):
        header = read(offset, 16) if offset < file_size else b""
        size = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4])
        if size < 8:
            break
        offset += size
        end = offset if header[4:8] in _MEDIA_BOXES else end
    return end


def _segment_end(read: Read) -> int:
    start = read(0, 256).find(_MATROSKA_SEGMENT) + len(_MATROSKA_SEGMENT)
    field = read(start, 8)
    if start < len(_MATROSKA_SEGMENT) or not field:
        return 0
    width = 9 - field[0].bit_length()  # Leading zeros give the width of the number.
    unknown = (1 << 7 * width) - 1  # All ones, as a browser's recorder writes it.
    size = int.from_bytes(field[:width]) & unknown
    return 0 if size == unknown else start + width + size


def _last_page_end(read: Read, file_size: int) -> int:
    offset = max(file_size - _LARGEST_OGG_PAGE, 0)
    tail = read(offset, _LARGEST_OGG_PAGE)
    if (page := tail.rfind(b"OggS\0")) < 0:
        return 0
    count = int.from_bytes(tail[page + 26 : page + 27])
    return offset + page + 27 + count + sum(tail[page + 27 : page + 27 + count])
