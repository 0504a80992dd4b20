"""Decodes the track that a player would, unless that one has no sound and another has."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator

import numpy as np

from tokenloom.runtime.errors import RequestError, invalid
from tokenloom_gateway.speech.audio.samples import packed_bytes

with contextlib.suppress(ImportError):  # `make gpu-check` serves text on hosts without PyAV.
    import av
    from av.container import InputContainer

TOLERATED_SECONDS = 0.25  # A tag between frames does not decode, and headers round.
_MAX_TRACKS = 32  # To listen to. Broadcasters use up to 16.
_ENOUGH_SECONDS = 1.0  # Of sound. A click or a chime is shorter.
# In dB of full scale. Between the first two, a sound must rise over the track's own noise.
_SILENT, _LOUD, _RISE = -60, -40, 6
_HEARD_LIVE = -50
_NOTHING = -200
# A packet of these runs on to the next frame that FFmpeg finds, over whatever lies between.
_UNFRAMED_FORMATS = ("flac", "mp3", "aac", "ac3", "eac3")


class Tracks:
    """A container's audio tracks, for one pass over it."""

    def __init__(self, container: InputContainer, only: int | None = None) -> None:
        streams = [each for each in container.streams.audio if only in (None, each.index)]
        if not streams:
            raise invalid("the file has no audio track")
        self._container = container
        self._tracks = [_Track(stream) for stream in sorted(streams, key=_rank)]
        decodable = [track for track in self._tracks if not track.is_broken]
        if not decodable:
            raise _undecodable()
        self._watched = {track.stream.index: track for track in decodable[:_MAX_TRACKS]}
        self._current = decodable[0]
        self.first_end = self.read_to = 0  # Where the first and last packets that were used end.

    @property
    def current(self) -> av.AudioStream:
        return self._current.stream

    def choose(self, check_duration: Callable[[float], None]) -> Generator[bytes, None, int]:
        """Listens for as long as it must, yields to take turns, and returns a track's index."""
        with contextlib.suppress(av.FFmpegError, OSError):  # Decoding meets it again, and says so.
            for packet in self._packets():
                if track := self._watched.get(packet.stream.index):
                    track.listen(packet)
                    check_duration(track.seconds)
                    if track.loud_seconds >= _ENOUGH_SECONDS:
                        self._drop_those_after(track)
                    if track.loud_seconds >= _ENOUGH_SECONDS or track.is_broken:
                        del self._watched[track.stream.index]
                    if not self._watched:
                        break
                yield b""
        sounds = [min(track.seconds_of_sound(), _ENOUGH_SECONDS) for track in self._tracks]
        if (most := max(sounds)) > TOLERATED_SECONDS:
            first = next(at for at, sound in enumerate(sounds) if sound >= 0.75 * most)
            return self._tracks[first].stream.index
        if len(self._tracks) > _MAX_TRACKS:
            raise invalid(
                f"the file has {len(self._tracks)} audio tracks, and the {_MAX_TRACKS} that were "
                "tried are silent; mark the right one as the default, or send it alone"
            )
        # Speech may be in a track that cannot be decoded, so that one is chosen, and refused.
        return max(self._tracks, key=lambda track: (track.is_broken, track.peak)).stream.index

    def frames(self) -> Iterator[av.AudioFrame | None]:
        """Of the best track that has had a sound so far, since a stream cannot be read twice.

        None stands for a packet that gave no frame, so that the caller can take turns.
        """
        for packet in self._packets():
            frames: list[av.AudioFrame] = []
            if track := self._watched.get(packet.stream.index):
                is_settled = len(self._tracks) == 1 or (track is self._current and track.is_heard)
                frames = track.decode(packet) if is_settled else self._try(track, packet)
            if frames and packet.pos is not None:
                is_padded = self._container.format.name in _UNFRAMED_FORMATS
                self.read_to = max(self.read_to, packet.pos + (1 if is_padded else packet.size))
                self.first_end = self.first_end or self.read_to
            yield from frames
            if not frames:
                yield None
        if any(each.is_broken for each in self._tracks) and self._current.peak <= _SILENT:
            raise _undecodable()

    def _try(self, track: _Track, packet: av.Packet[av.stream.Stream]) -> list[av.AudioFrame]:
        """The packet's frames, if its track is the current one once it has been listened to."""
        frames = track.listen(packet)
        if track.is_heard:
            self._current = track
            self._drop_those_after(track)
        elif track.is_broken:
            del self._watched[track.stream.index]
            if not self._watched:
                raise _undecodable()
            if track is self._current:
                self._current = next(iter(self._watched.values()))
        return frames if track is self._current else []

    def _drop_those_after(self, track: _Track) -> None:
        while next(reversed(self._watched.values())) is not track:
            self._watched.popitem()

    def _packets(self) -> Iterator[av.Packet[av.stream.Stream]]:
        # PyAV ends with an IndexError if a track has appeared that the header did not have.
        with contextlib.suppress(IndexError):
            yield from self._container.demux()


def _undecodable() -> RequestError:
    return invalid("the audio track is in an encoding that cannot be decoded")


def _rank(stream: av.AudioStream) -> tuple[bool, bool]:
    """FFmpeg calls MP4's enabled tracks default. MPEG-TS has none, but marks descriptions."""
    kinds = av.stream.Disposition
    is_aside = stream.disposition & (kinds.comment | kinds.visual_impaired | kinds.descriptions)
    return not stream.disposition & kinds.default, bool(is_aside)


class _Track:
    def __init__(self, stream: av.AudioStream) -> None:
        self.stream = stream
        self.is_broken = not stream.codec_context
        self.seconds = self.loud_seconds = 0.0  # Of what was listened to.
        self.peak = -math.inf
        self._samples = Counter[int]()  # At each level.
        self._form: tuple[str, str, int] | None = None
        self._to_floats = av.AudioResampler("flt")
        self._lost = 0.0

    @property
    def is_heard(self) -> bool:
        return self.peak > _HEARD_LIVE

    def decode(self, packet: av.Packet[av.stream.Stream]) -> list[av.AudioFrame]:
        try:
            return self.stream.decode(packet)
        except av.InvalidDataError:
            self._lost += float((packet.duration or 0) * (self.stream.time_base or 0)) or 0.02
            if self._lost > TOLERATED_SECONDS:
                raise
            return []

    def listen(self, packet: av.Packet[av.stream.Stream]) -> list[av.AudioFrame]:
        """Decodes, and notes the levels, or that the track is broken."""
        try:
            frames = self.decode(packet)
            levels = [self._level(frame) for frame in frames]
        except av.FFmpegError:
            self.is_broken = True
            return []
        for frame, level in zip(frames, levels, strict=True):
            seconds = frame.samples / max(frame.sample_rate, 1)
            self.seconds += seconds
            self.loud_seconds += seconds * (level > _LOUD)
            self.peak = max(self.peak, level)
            self._samples[level] += frame.samples
        return frames

    def seconds_of_sound(self) -> float:
        if not (total := self._samples.total()):
            return 0.0
        levels, counts = np.array(sorted(self._samples.items())).T
        noise = levels[np.searchsorted(counts.cumsum(), total / 5)]
        floor = min(max(noise + _RISE, _SILENT), _LOUD)
        return float(counts[levels > floor].sum() / total * self.seconds)

    def _level(self, frame: av.AudioFrame) -> int:
        """Of the loudest channel, in dB of full scale. A constant offset is no sound."""
        if (form := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._form:
            self._form, self._to_floats = form, av.AudioResampler("flt")
        data = b"".join(map(packed_bytes, self._to_floats.resample(frame)))
        values = np.frombuffer(data, np.float32).reshape(-1, frame.layout.nb_channels)
        power = values.T.clip(-1, 1, order="C").var(axis=1).max() if len(values) else 0
        return round(10 * math.log10(power)) if power > 0 else _NOTHING
