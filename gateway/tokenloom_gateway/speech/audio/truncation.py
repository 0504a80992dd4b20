"""Tells a file that was cut short from one that is whole. FFmpeg reads either without a word."""

import io
from typing import BinaryIO

from tokenloom_gateway.speech.audio import headers
from tokenloom_gateway.speech.audio.headers import Read

_HEADER_BYTES = 64  # Some recorders count their header into the size of the samples.
_LARGEST_OGG_PAGE = 65_307
_MEDIA_BOXES = (b"moov", b"moof", b"mdat")
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def missing_bytes(file: BinaryIO) -> int:
    """How many more bytes the file's own structure promises, at least."""
    size, read = file.seek(0, io.SEEK_END), headers.reader(file)
    head = read(0, 12)
    if head[4:8] == b"ftyp":
        # Phones and taggers put other things after the last box that matters.
        ends = [end for name, _, end in headers.MP4.walk(read, 0) if name in _MEDIA_BOXES]
        end = max(ends, default=0)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        end = _segment_end(read)
    elif head.startswith(b"OggS"):
        end = _last_page_end(read, size)
    elif (extent := headers.stated_extent(read)) and not extent.is_a_guess:
        end = max(extent.end - _HEADER_BYTES, extent.start)
    else:
        end = 0
    return max(end - size, 0)


def states_its_duration(file: BinaryIO, format_name: str, tracks: int) -> bool:
    """Whether the duration that FFmpeg reports is the audio's own, from a header."""
    if format_name == "matroska,webm":
        return tracks == 1
    if format_name != "mp3":
        return format_name in ("flac", "au")
    read = headers.reader(file)
    first_frame = headers.id3_size(read(0, 10))
    frame = read(first_frame, 64)
    for mark, size_at in ((b"Xing", 12), (b"Info", 12), (b"VBRI", 10)):
        if (at := frame.find(mark, 0, 48)) >= 0:
            # FFmpeg guesses from the bit rate once the file is a sixteenth larger than stated.
            size = int.from_bytes(frame[at + size_at :][:4])
            position, end = file.tell(), file.seek(0, io.SEEK_END)
            file.seek(position)
            return end - first_frame <= size + size // 16
    return False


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
