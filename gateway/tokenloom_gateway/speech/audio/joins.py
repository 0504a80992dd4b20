"""Tells files that were joined end to end, where FFmpeg would drop or garble the later ones."""

from __future__ import annotations

import contextlib
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import BinaryIO

from tokenloom.runtime.errors import RequestError, invalid
from tokenloom_gateway.speech.audio import headers
from tokenloom_gateway.speech.audio.opening import open_audio

with contextlib.suppress(ImportError):  # `make gpu-check` serves text on hosts without PyAV.
    import av
    from av.container import InputContainer

# How a file begins, by FFmpeg's name for its format. Each is too long to turn up by chance.
_STARTS = {
    name: re.compile(pattern, re.DOTALL)
    for name, pattern in {
        "wav": rb"R(?:IFF|F64)....WAVE",
        "avi": rb"RIFF....AVI LIST",
        "w64": rb"riff\x2e\x91\xcf\x11",
        "aiff": rb"FORM....AIF[FC]",
        "au": rb"\.snd\0\0......\0\0\0",
        "caf": rb"caff\0\x01\0\0",
        "flac": rb"fLaC[\0\x80]\0\0\x22",
        "mp3": rb"Xing\0\0\0(?<=\0{4}.{7})",
        "mp3 at one bit rate": rb"Info\0\0\0(?<=\0{4}.{7})",
        "ogg": rb"OggS\0\x02\0{8}",
        "mov": rb"ftyp[ -~]{4}(?<=\0\0\0[\x10-\x40].{8})",
        "matroska": rb"\x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86]",
        "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
        "flv": rb"FLV\x01.\0\0\0\x09",
        "wv": rb"wvpk.{5}\x04.{6}\0\0\0\0",
    }.items()
}
_LONGEST_START = 32
_OWN_START = 8  # Bytes in which the first file's lies.
# FFmpeg reads on into a second file of these, but keeps to the first one's header.
_BARE = ("wav", "au", "caf")  # Of these it takes a later header for samples.
_READ_ON = (*_BARE, "avi", "matroska", "mov")
# MPEG-TS has no header. A later part may carry its audio in another track, which is never read.
_MPEG_AUDIO_PACKET = re.compile(rb"\x00\x00\x01[\xbd\xc0-\xdf]..[\x80-\x8f]", re.DOTALL)
_TRAILING_PACKETS = 4  # For each track. They do not end at quite the same moment.
_REMEMBERED_PACKETS = 1024
_SELF_DESCRIBING = ("opus", "mp3", "mp2")
_PCM = re.compile(r"pcm_(?:[suf](\d+)(?:le|be)?|mulaw|alaw)")
_HEADER_BYTES = 1 << 14
_BLOCK_BYTES = 1 << 20
_MAX_COMPARISONS = 4  # In a block.


class Watch:
    """Is shown a stream's bytes in order, and notes where other files begin."""

    def __init__(self, container: InputContainer | None = None, offset: int = 0) -> None:
        self.container = container  # Of the first file, once that is open.
        self._recent = b""
        self._count = offset
        self._packets = deque[int](maxlen=_REMEMBERED_PACKETS)  # Their offsets.
        self._last_start = 0
        self._uncompared: list[tuple[str, bytearray]] = []  # Formats, and their first bytes.

    def see(self, data: bytes) -> None:
        for _, header in self._uncompared:
            header += data[: _HEADER_BYTES - len(header)]
        block, offset = self._recent + data, self._count - len(self._recent)
        for name, pattern in _STARTS.items():
            for match in pattern.finditer(block, max(_OWN_START - offset, 0)):
                if match.end() > len(self._recent):
                    self._last_start = max(self._last_start, offset + match.start())
                    if len(self._uncompared) < _MAX_COMPARISONS:
                        header = bytearray(block[match.start() : match.start() + _HEADER_BYTES])
                        self._uncompared.append((name, header))
        for match in _MPEG_AUDIO_PACKET.finditer(block):
            if match.end() > len(self._recent):
                self._packets.append(offset + match.start())
        self._recent, self._count = block[-_LONGEST_START:], self._count + len(data)

    def check_so_far(self, least_bytes: int = _HEADER_BYTES) -> None:
        """Raises if a file has begun that is being misread."""
        while self.container and self._uncompared and len(self._uncompared[0][1]) >= least_bytes:
            name, header = self._uncompared.pop(0)
            _check_alike(self.container, name, bytes(header))

    def check_after(self, offset: int) -> None:
        """Once FFmpeg has stopped. Raises too if a file begins at that offset or later."""
        if self._last_start >= max(offset, _OWN_START):
            raise _joined()
        self.check_so_far(least_bytes=0)

    def check_tracks_after(self, offset: int) -> None:
        """Raises if MPEG audio goes on past that offset, where the track that was read ends."""
        if not self.container or _format(self.container) not in ("mpegts", "mpeg"):
            return
        unread = sum(packet >= offset for packet in self._packets)
        if unread > _TRAILING_PACKETS * len(self.container.streams.audio):
            raise invalid(
                "the audio goes on in another track after the first has ended, as when files are "
                "joined end to end; send one file or one track at a time"
            )


def check_file(
    file: BinaryIO, container: InputContainer, read_to: int, *, is_damaged: bool = False
) -> Iterator[bytes]:
    """Raises if another file begins in what was not read, or was misread. Yields to take turns."""
    read, own = headers.reader(file), _format(container)
    watch = Watch(container, read_to)
    for offset in itertools.count(read_to, _BLOCK_BYTES):
        if not (block := read(offset, _BLOCK_BYTES)):
            break
        watch.see(block)
        watch.check_after(read_to)
        yield b""
    if not is_damaged:
        watch.check_tracks_after(read_to)
    extent = headers.stated_extent(read) if own in _BARE else None
    if own not in _READ_ON or (extent and not extent.is_a_guess):
        return
    for offset in range(_OWN_START, read_to, _BLOCK_BYTES):
        block = read(offset, _BLOCK_BYTES + _LONGEST_START)
        for name in _STARTS if own in _BARE else [own]:
            for match in itertools.islice(_STARTS[name].finditer(block), _MAX_COMPARISONS):
                _check_alike(container, name, read(offset + match.start(), _HEADER_BYTES))
            yield b""


def check_start(head: bytes) -> None:
    """Raises if another file begins with these bytes."""
    if any(pattern.search(head) for pattern in _STARTS.values()):
        raise _joined()


def sample_bytes(stream: av.AudioStream) -> int:
    """Of one channel of plain samples, which can be read from anywhere. 0 for any other codec."""
    match = _PCM.fullmatch(stream.codec_context.name)
    return int(match[1] or 8) // 8 if match else 0


def _format(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def _check_alike(container: InputContainer, name: str, header: bytes) -> None:
    """Raises unless the file that has this header is read rightly with the container's own."""
    own = _format(container)
    is_bare = own in _BARE
    if own not in _READ_ON or (name != own and not is_bare):
        return
    # Wider samples would be out of step after a header that is read as sound.
    if name == own != "mov" and not (is_bare and sample_bytes(container.streams.audio[0]) > 2):
        with (
            contextlib.suppress(RequestError),
            open_audio(io.BytesIO(header), header, None, live=True) as other,
        ):
            if _forms(other) == _forms(container):
                return
    raise _joined()


def _forms(container: InputContainer) -> list[tuple[object, ...]]:
    """What a decoder must be told of each track."""
    return [
        (stream.index, name)
        if (name := codec.codec.canonical_name) in _SELF_DESCRIBING
        else (stream.index, name, codec.sample_rate, codec.channels)
        for stream in container.streams.audio
        if (codec := stream.codec_context)
    ]


def _joined() -> RequestError:
    return invalid(
        "the audio is several files joined end to end, and only the first can be read; "
        "send one file at a time, or raw PCM"
    )
