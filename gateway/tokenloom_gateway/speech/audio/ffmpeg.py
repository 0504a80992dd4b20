"""Reads audio with FFmpeg, from its bytes alone. Everything here blocks."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, BinaryIO

from tokenloom.runtime.errors import RequestError, invalid, quoted
from tokenloom.v1.transcription_pb2 import RawPcm
from tokenloom_gateway.speech.audio import headers, joins, surplus
from tokenloom_gateway.speech.audio.opening import open_audio
from tokenloom_gateway.speech.audio.samples import RATE, Converter
from tokenloom_gateway.speech.audio.surplus import Reader
from tokenloom_gateway.speech.audio.tracks import TOLERATED_SECONDS, Tracks

with contextlib.suppress(ImportError):  # `make gpu-check` serves text on hosts without PyAV.
    import av
    from av.container import InputContainer

Blocks = Generator[bytes, None, None]  # An empty one only lets other work have a turn.

_GUESSED_DURATIONS = ("mp3", "aac", "ac3", "eac3", "amr", "mpeg", "mpegts")
_TIMED_FORMATS = ("matroska", "ogg", "mov", "flv")
_LONGEST_GAP_SECONDS = 600  # Anything longer is a clock that was reset.
_ENCODINGS = ("s16le", "s16be", "s24le", "s32le", "f32le", "u8", "mulaw", "alaw")
_RATES = range(1_000, 768_001)
_RATES_ALLOWED = f"it must be from {_RATES[0]} to {_RATES[-1]}"
_MAX_CHANNELS = 64
_HEAD_BYTES = 512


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
    """Yields the samples of a whole file, and raises if any of it is missing or left unread."""
    if not (head := file.read(_HEAD_BYTES)):
        raise invalid("the audio is empty")
    if pcm is None and (missing := headers.missing_bytes(file)):
        raise invalid(f"the audio is truncated: its last {missing} bytes or more are missing")
    extent = headers.stated_extent(headers.reader(file)) if pcm is None else None
    with contextlib.ExitStack() as stack:

        def open_file() -> InputContainer:
            file.seek(0)
            return stack.enter_context(open_audio(file, head, pcm, live=False))

        container = open_file()
        name, duration = container.format.name, (container.duration or 0) / av.time_base
        stated = duration if headers.states_its_duration(file, name, len(container.streams)) else 0
        if stated or name not in _GUESSED_DURATIONS:
            check_duration(duration)
        if len(container.streams.audio) > 1:
            index = yield from Tracks(container).choose(check_duration)
            container = open_file()
            tracks = Tracks(container, only=index)
        else:
            tracks = Tracks(container)

        def frames() -> Iterator[av.AudioFrame | None]:
            yield from tracks.frames()
            if extent:
                # Of two chunks of samples, FFmpeg reads only the second.
                skipped = extent.start < extent.end < tracks.first_end
                file.seek(offset := extent.end if skipped else max(extent.end, tracks.read_to))
                yield from surplus.frames(Reader(file, offset), extent, tracks.current)

        try:
            seconds = yield from _decode(container, frames(), Converter(block=RATE))
            _check_length(seconds, stated)
        except RequestError:
            if pcm is None and tracks.first_end:
                yield from joins.check_file(file, container, tracks.first_end, is_damaged=True)
            raise
        if pcm is None:
            yield from joins.check_file(file, container, tracks.read_to)


def decode_stream(pipe: Any, pcm: RawPcm | None, start: float = 0.0) -> Blocks:
    """Yields samples as soon as their bytes can be read. The stream may end anywhere.

    `start` is the time of the first sample, with which resumed raw PCM gives the same samples.
    """
    if not (head := pipe.peek(_HEAD_BYTES)):
        raise invalid("the audio is empty")
    if pcm is not None:
        with open_audio(pipe, head, pcm, live=True) as container:
            yield from _decode(container, Tracks(container).frames(), Converter(None, start))
        return
    watch, converter = joins.Watch(), Converter(block=None)
    reader = Reader(pipe, watcher=watch.see)
    extent = headers.stated_extent(reader.peek_at)
    source: Any = surplus.UpTo(extent, reader)
    with open_audio(source, reader.peek(_HEAD_BYTES), None, live=True) as container:
        tracks = Tracks(container)
        watch.container = container

        def frames() -> Iterator[av.AudioFrame | None]:
            for frame in tracks.frames():
                watch.check_so_far()
                yield frame
            if extent:
                reader.skip(extent.end - reader.offset)
                yield from surplus.frames(reader, extent, tracks.current)

        try:
            yield from _decode(container, frames(), converter)
        except RequestError:
            is_mp4 = container.format.name.startswith("mov")
            if is_mp4 and not converter.seconds:
                raise invalid(
                    "the audio is MP4 or M4A with its index last, so it cannot be heard live; "
                    "send it as a file"
                ) from None
            if tracks.first_end:
                watch.check_after(tracks.first_end)
            raise
        watch.check_after(tracks.read_to)
        while reader.read(io.DEFAULT_BUFFER_SIZE):  # FFmpeg may stop where a first file ends.
            watch.check_after(tracks.read_to)
        watch.check_tracks_after(tracks.read_to)


def _check_length(seconds: float, stated: float) -> None:
    if seconds < stated - TOLERATED_SECONDS:
        raise invalid(
            f"the audio is truncated or damaged: it ends after {seconds:.1f} s of the "
            f"{stated:.1f} s that its header states"
        )
    if not seconds:
        raise invalid("the audio is empty: it has a header and no samples")


def _decode(
    container: InputContainer, frames: Iterable[av.AudioFrame | None], converter: Converter
) -> Generator[bytes, None, float]:
    """Returns the time that it reached. Gaps become silence, so that subtitles stay in step."""
    timed = container.format.name.startswith(_TIMED_FORMATS)
    origin, reached = (container.start_time or 0) / av.time_base, 0.0
    try:
        for frame in frames:
            if frame is None:
                yield b""
                continue
            if frame.sample_rate not in _RATES:
                raise invalid(f"the audio's sample rate is {frame.sample_rate}; {_RATES_ALLOWED}")
            if timed and frame.time is not None:
                gap = frame.time - origin - converter.seconds
                if TOLERATED_SECONDS < gap < _LONGEST_GAP_SECONDS:
                    yield from converter.pause(gap)
                reached = frame.time + frame.samples / frame.sample_rate
            yield converter.push(frame)
    except (av.FFmpegError, OSError) as error:
        problem = f"the audio is damaged after {converter.seconds:.1f} s: {error.strerror}"
        raise invalid(problem) from None
    yield converter.flush()
    return max(converter.seconds, reached)
