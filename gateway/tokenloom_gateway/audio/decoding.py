"""Reads audio with FFmpeg, from its bytes alone. Everything here blocks."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO

from tokenloom.runtime.errors import RequestError, invalid, quoted
from tokenloom.v1.transcription_pb2 import RawPcm
from tokenloom_gateway.audio import surplus, truncation
from tokenloom_gateway.audio.samples import RATE, Converter

with contextlib.suppress(ImportError):  # `make gpu-check` serves text on hosts without PyAV.
    import av
    from av.container import InputContainer

Blocks = Generator[bytes, None, None]

# FFmpeg's names for formats that hold their own audio. A playlist or a script is none of them.
_FORMATS = (
    "wav,w64,aiff,au,caf,flac,mp3,ogg,mov,matroska,aac,ac3,eac3,amr,asf,wv,ape,nistsphere,"
    "avi,flv,mpeg,mpegts"
)
_GUESSED_DURATIONS = ("mp3", "aac", "ac3", "eac3", "amr", "mpeg", "mpegts")
_TIMED_FORMATS = ("matroska", "ogg", "mov", "flv")
_LONGEST_GAP_SECONDS = 600  # Anything longer is a clock that was reset.
_NO_OTHER_SOURCE = {"protocol_whitelist": "none"}
_NO_READ_AHEAD = {"probesize": "32", "analyzeduration": "1", "max_probe_packets": "1"}
_SIGNATURES = {
    "WAV": rb"RIFF....WAVE",
    "AIFF": rb"FORM....AIF",
    "FLAC": rb"fLaC",
    "MP3": rb"ID3[\x02-\x04]",
    "Ogg": rb"OggS",
    "WebM": rb"\x1a\x45\xdf\xa3",
}
_ENCODINGS = ("s16le", "s16be", "s24le", "s32le", "f32le", "u8", "mulaw", "alaw")
_RATES = range(1_000, 768_001)
_RATES_ALLOWED = f"it must be from {_RATES[0]} to {_RATES[-1]}"
_MAX_CHANNELS = 64
_HEAD_BYTES = 512
_TOLERATED_SECONDS = 0.25  # A tag between frames does not decode, and headers round.


def check_pcm(pcm: RawPcm) -> None:
    if pcm.sample_rate not in _RATES:
        raise invalid(f"pcm.sample_rate is {pcm.sample_rate}; {_RATES_ALLOWED}")
    if pcm.channels > _MAX_CHANNELS:
        raise invalid(f"pcm.channels is {pcm.channels}; the limit is {_MAX_CHANNELS}")
    if pcm.encoding and pcm.encoding not in _ENCODINGS:
        raise invalid(
            f"pcm.encoding is {quoted(pcm.encoding)}; it must be one of {', '.join(_ENCODINGS)}"
        )


def decode_file(
    file: BinaryIO, pcm: RawPcm | None, check_duration: Callable[[float], None]
) -> Blocks:
    """Yields the samples of a whole file, and raises if any of it is missing."""
    head = file.read(_HEAD_BYTES)
    if not head:
        raise invalid("the audio is empty")
    if pcm is None and (missing := truncation.missing_bytes(file)):
        raise invalid(f"the audio is truncated: its last {missing} bytes or more are missing")
    if pcm is None:
        surplus.check_file(file)
    file.seek(0)
    with _open(file, head, pcm, {}) as container:
        name, duration = container.format.name, (container.duration or 0) / av.time_base
        stated = (
            duration if truncation.states_its_duration(file, name, len(container.streams)) else 0
        )
        if stated or name not in _GUESSED_DURATIONS:
            check_duration(duration)
        seconds = yield from _decode(container, Converter(block=RATE))
    if seconds < stated - _TOLERATED_SECONDS:
        raise invalid(
            f"the audio is truncated or damaged: it ends after {seconds:.1f} s of the "
            f"{stated:.1f} s that its header states"
        )
    if not seconds:
        raise invalid("the audio is empty: it has a header and no samples")


def decode_stream(pipe: Any, pcm: RawPcm | None) -> Blocks:
    """Yields samples as soon as their bytes can be read. The stream may end anywhere."""
    if not (head := pipe.peek(_HEAD_BYTES)):
        raise invalid("the audio is empty")
    checked, converter = surplus.CheckedPipe(pipe), Converter(block=None)
    source: Any = checked if pcm is None else pipe
    with _open(source, head, pcm, _NO_READ_AHEAD) as container:
        try:
            yield from _decode(container, converter)
        except RequestError:
            is_mp4 = container.format.name.startswith("mov")
            if is_mp4 and container.streams.audio and not converter.seconds:
                raise invalid(
                    "the audio is MP4 or M4A with its index last, so it cannot be heard live; "
                    "send it as a file"
                ) from None
            raise
    checked.finish()


def _open(
    file: BinaryIO, head: bytes, pcm: RawPcm | None, options: dict[str, str]
) -> InputContainer:
    name = None if pcm is None else pcm.encoding or "s16le"
    options = options | _NO_OTHER_SOURCE | {"format_whitelist": name or _FORMATS}
    if pcm is not None:
        options |= {"sample_rate": str(pcm.sample_rate), "ch_layout": f"{pcm.channels or 1}C"}
    try:
        return av.open(file, "r", name, container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):  # The last two from a seek to nowhere.
        raise _unreadable(head) from None


def _unreadable(head: bytes) -> RequestError:
    for name, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return invalid(f"the audio begins as {name} does, but is truncated or damaged")
    if head[4:8] == b"ftyp":
        return invalid("the audio is MP4 or M4A without its index: truncated, or sent live")
    if _is_text(head):
        return invalid("the input is text, not audio; a playlist or a link is never followed")
    return invalid(
        "the input is not audio in a known format, such as WAV, FLAC, MP3, Ogg, M4A or WebM; "
        "for raw PCM, give its sample rate"
    )


def _is_text(head: bytes) -> bool:
    text = head.decode("utf-8-sig", errors="replace")[:-1]  # It may end inside a character.
    return "\N{REPLACEMENT CHARACTER}" not in text and "".join(text.split()).isprintable()


def _decode(container: InputContainer, converter: Converter) -> Generator[bytes, None, float]:
    """Returns the time that it reached. Gaps become silence, so that subtitles stay in step."""
    timed = container.format.name.startswith(_TIMED_FORMATS)
    origin, reached = (container.start_time or 0) / av.time_base, 0.0
    for frame in _frames(container, converter):
        if frame.sample_rate not in _RATES:
            raise invalid(f"the audio's sample rate is {frame.sample_rate}; {_RATES_ALLOWED}")
        if timed and frame.time is not None:
            gap = frame.time - origin - converter.seconds
            if _TOLERATED_SECONDS < gap < _LONGEST_GAP_SECONDS:
                yield from converter.pause(gap)
            reached = frame.time + frame.samples / frame.sample_rate
        yield converter.push(frame)
    yield converter.flush()
    return max(converter.seconds, reached)


def _frames(container: InputContainer, converter: Converter) -> Iterator[av.AudioFrame]:
    if not container.streams.audio:
        raise invalid("the file has no audio track")
    stream = container.streams.audio[0]
    if not stream.codec_context:
        raise invalid("the audio track is in an encoding that cannot be decoded")
    lost = 0.0
    try:
        for packet in container.demux(stream):
            try:
                yield from stream.decode(packet)
            except av.InvalidDataError:
                lost += float((packet.duration or 0) * (stream.time_base or 0)) or 0.02
                if lost > _TOLERATED_SECONDS:
                    raise
    except (av.FFmpegError, OSError) as error:
        problem = f"the audio is damaged after {converter.seconds:.1f} s: {error.strerror}"
        raise invalid(problem) from None
