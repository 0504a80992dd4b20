"""Makes audio files of any shape, and decodes them as the gateway does."""

import io
import wave

import av
import numpy as np

from tests.support import speech
from tokenloom_gateway.speech.audio.ffmpeg import decode_file, decode_stream
from tokenloom_gateway.speech.audio.samples import from_bytes


class Trickle:
    def __init__(self, data, most=33):
        self._file = io.BufferedReader(io.BytesIO(data))
        self._most = most
        self.peek, self.tell = self._file.peek, self._file.tell

    def read(self, count):
        return self._file.read(min(count, self._most))


def decode(data, pcm=None):
    return from_bytes(b"".join(decode_file(io.BytesIO(data), pcm, lambda seconds: None)))


def decode_live(data, pcm=None, start=0.0, most=333):
    return from_bytes(b"".join(decode_stream(Trickle(data, most), pcm, start)))


def assert_sounds_like(decoded, spoken):
    assert abs(len(decoded) - len(spoken)) < speech.RATE / 10
    length = min(len(decoded), len(spoken))
    assert np.corrcoef(decoded[:length], spoken[:length])[0, 1] > 0.95


def interleave(*channels):
    return np.stack(channels, axis=1).round().astype("<i2")


def wav(*channels):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((len(channels), 2, speech.RATE, 0, "NONE", ""))
        writer.writeframes(interleave(*channels).tobytes())
    return file.getvalue()


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def mux(tracks, container, codec, rate=speech.RATE, marks=(), seekable=True, **options):
    """A track is [samples] or [samples, 2]. `marks` names each one's disposition, if any."""
    file = io.BytesIO() if seekable else _Pipe()
    tracks = [np.asarray(track).round().astype("<i2").reshape(len(track), -1) for track in tracks]
    layouts = ["mono" if track.shape[1] == 1 else "stereo" for track in tracks]
    with av.open(file, "w", format=container, container_options=options) as output:
        streams = [output.add_stream(codec, rate=rate, layout=layout) for layout in layouts]
        for stream in streams:
            stream.bit_rate = 64_000
        for stream, mark in zip(streams, marks, strict=False):
            stream.disposition = av.stream.Disposition[mark] if mark else 0
        for start in range(0, max(map(len, tracks)), 1_600):
            for track, layout, stream in zip(tracks, layouts, streams, strict=True):
                if len(piece := track[start : start + 1_600]):
                    frame = av.AudioFrame.from_ndarray(piece.reshape(1, -1), "s16", layout)
                    frame.sample_rate, frame.pts = speech.RATE, start
                    output.mux(stream.encode(frame))
        for stream in streams:
            output.mux(stream.encode(None))
    return file.getvalue()
