"""What a file's own structure promises: where its audio ends, and whether it was cut short."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal

Read = Callable[[int, int], bytes]  # That many bytes at an offset, or fewer at the end.

_GUESSED_SIZE = 0x7F00_0000  # A program that writes to a pipe claims about this much, or more.
_MAX_CHUNKS = 100_000
_FARTHEST = 1 << 62
_ASF_FILE = bytes.fromhex("3026b2758e66cf11")
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf11")
_ASF_DATA_HEADER_BYTES = 50
_HEADER_BYTES = 64  # Some recorders count their header into the size of the samples.
_LARGEST_OGG_PAGE = 65_307
_MEDIA_BOXES = (b"moov", b"moof", b"mdat")
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


@dataclass(frozen=True)
class Syntax:
    """How a format writes the header of a chunk."""

    name: slice
    size: slice
    order: Literal["little", "big"]
    padded_to: int = 1
    counts_itself: bool = False

    def parse(self, header: bytes) -> tuple[bytes, int, int] | None:
        """The name, the header's length, and the whole chunk's. None if it is no header."""
        name, length = header[self.name], max(self.name.stop, self.size.stop)
        if len(header) < length or not (name.isascii() and name.decode().isprintable()):
            return None
        size = int.from_bytes(header[self.size], self.order)
        if self is MP4 and size == 1:
            length, size = 16, int.from_bytes(header[8:16])
        return name, length, size if self.counts_itself else length + size

    def walk(self, read: Read, offset: int) -> Iterator[tuple[bytes, int, int]]:
        """Each chunk's name, and where its contents start and end."""
        for _ in range(_MAX_CHUNKS):
            if offset > _FARTHEST or not (chunk := self.parse(read(offset, 24))):
                return
            name, length, size = chunk
            yield name, offset + length, offset + size
            if size < length:
                return
            offset += size + -size % self.padded_to


WAV = Syntax(slice(0, 4), slice(4, 8), "little", padded_to=2)
AIFF = Syntax(slice(0, 4), slice(4, 8), "big", padded_to=2)
W64 = Syntax(slice(0, 4), slice(16, 24), "little", padded_to=8, counts_itself=True)
CAF = Syntax(slice(0, 4), slice(4, 12), "big")
MP4 = Syntax(slice(4, 8), slice(0, 4), "big", counts_itself=True)


@dataclass(frozen=True)
class Extent:
    """Of the audio, in bytes of the file."""

    start: int
    end: int
    syntax: Syntax | None  # Of the chunks that may follow.
    file_end: int = 0  # If that is stated too.
    is_a_guess: bool = False


def reader(file: BinaryIO) -> Read:
    def read(offset: int, count: int) -> bytes:
        position = file.tell()
        file.seek(min(offset, file.seek(0, 2)))
        data = file.read(count)
        file.seek(position)
        return data

    return read


def id3_size(header: bytes) -> int:
    """Of the ID3v2 tag that begins with these bytes, or 0."""
    if not header.startswith((b"ID3\x02", b"ID3\x03", b"ID3\x04")):
        return 0
    return 10 + sum(byte << 7 * place for place, byte in enumerate(header[9:5:-1]))


def stated_extent(read: Read) -> Extent | None:
    """None for a format that FFmpeg reads to its last byte, whatever the header states."""
    head = read(0, 12)
    if head.startswith((b"RIFF", b"RF64", b"BW64")) and head[8:] == b"WAVE":
        return _wav(read)
    if head.startswith(b"FORM") and head[8:11] == b"AIF":
        return _find(read, AIFF, 12, b"SSND", preamble=8)
    if head.startswith(b"riff\x2e\x91"):
        return _find(read, W64, 40, b"data")
    if head.startswith(b"caff"):
        return _find(read, CAF, 8, b"data", preamble=4)
    if head.startswith(_ASF_FILE):
        return _asf(read)
    return _mp4(read) if head[4:8] == b"ftyp" else None


def _find(
    read: Read, syntax: Syntax, offset: int, wanted: bytes, preamble: int = 0
) -> Extent | None:
    for name, start, end in syntax.walk(read, offset):
        if name == wanted:
            if end > _FARTHEST:
                return None
            whole = 8 + int.from_bytes(read(4, 4), syntax.order) if syntax in (WAV, AIFF) else 0
            file_end = whole if whole < _GUESSED_SIZE else 0
            is_a_guess = end - start >= _GUESSED_SIZE
            return Extent(
                start + preamble, max(end, start + preamble), syntax, file_end, is_a_guess
            )
    return None  # Some writers leave out the padding, which FFmpeg can put up with.


def _wav(read: Read) -> Extent | None:
    if not (extent := _find(read, WAV, 12, b"data")):
        return None
    if read(12, 4) == b"ds64":
        whole, size = (int.from_bytes(read(at, 8), "little") for at in (20, 28))
        if max(whole, size) > _FARTHEST:
            return None
        return Extent(extent.start, extent.start + size, WAV, 8 + whole)
    return None if extent.end - extent.start in (0, 0xFFFF_FFFF) else extent


def _asf(read: Read) -> Extent | None:
    if (data := int.from_bytes(read(16, 8), "little")) > _FARTHEST:
        return None
    header = read(0, min(data, 1 << 16))
    flags = header[header.find(_ASF_PROPERTIES) + 88 :][:1]
    size = int.from_bytes(read(data + 16, 8), "little")
    is_broadcast = int.from_bytes(flags) & 1
    if is_broadcast or not 2 * _ASF_DATA_HEADER_BYTES <= size < _FARTHEST:
        return None
    return Extent(data + _ASF_DATA_HEADER_BYTES, data + size, None)


def _mp4(read: Read) -> Extent | None:
    """Only an index that comes first can have been left behind by the recording."""
    indexed = False
    for name, start, end in MP4.walk(read, 0):
        if name == b"moof" or (name == b"mdat" and not (indexed and start <= end < _FARTHEST)):
            break
        if name == b"mdat":
            return Extent(start, end, MP4)
        indexed |= name == b"moov"
    return None


def missing_bytes(file: BinaryIO) -> int:
    """How many more bytes the file's own structure promises, at least."""
    size, read = file.seek(0, io.SEEK_END), reader(file)
    head = read(0, 12)
    if head[4:8] == b"ftyp":
        # Phones and taggers put other things after the last box that matters.
        ends = [end for name, _, end in MP4.walk(read, 0) if name in _MEDIA_BOXES]
        end = max(ends, default=0)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        end = _segment_end(read)
    elif head.startswith(b"OggS"):
        end = _last_page_end(read, size)
    elif (extent := stated_extent(read)) and not extent.is_a_guess:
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
    read = reader(file)
    first_frame = id3_size(read(0, 10))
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
