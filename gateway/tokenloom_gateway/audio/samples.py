"""The one form that audio has behind the decoder: mono little-endian int16 at 16 kHz."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

with contextlib.suppress(ImportError):  # `make gpu-check` serves text on hosts without PyAV.
    import av

RATE = 16_000
SAMPLE_BYTES = 2
Samples = NDArray[np.int16]


def from_bytes(data: bytes) -> Samples:
    return np.frombuffer(data, "<i2")


class Converter:
    def __init__(self, block: int | None) -> None:
        """Samples are held back until there is a `block` of them, which is cheaper."""
        self._block = block
        self.seconds = 0.0  # Pushed so far.
        self._form: tuple[str, str, int] | None = None
        self._resampler: av.AudioResampler | None = None

    def push(self, frame: av.AudioFrame) -> bytes:
        self.seconds += frame.samples / frame.sample_rate
        before = b""
        # Files that were joined end to end can change form midway.
        if (form := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._form:
            before = self.flush()
            self._form = form
            self._resampler = av.AudioResampler("flt", rate=RATE, frame_size=self._block)
        frame.pts = None
        return before + self._convert(frame)

    def pause(self, seconds: float) -> Iterator[bytes]:
        yield self.flush()
        self.seconds += seconds
        for left in range(round(seconds * RATE), 0, -RATE):
            yield bytes(min(left, RATE) * SAMPLE_BYTES)

    def flush(self) -> bytes:
        rest = self._convert(None)
        self._form = self._resampler = None
        return rest

    def _convert(self, frame: av.AudioFrame | None) -> bytes:
        return b"".join(map(_mono, self._resampler.resample(frame))) if self._resampler else b""


def _mono(frame: av.AudioFrame) -> bytes:
    """FFmpeg's own mix would drop the fourth of six microphones, taking it for a subwoofer."""
    channels = frame.layout.nb_channels
    values = np.frombuffer(bytes(frame.planes[0]), np.float32, frame.samples * channels)
    mixed = values.reshape(-1, channels).clip(-1, 1).sum(axis=1) * (32768 / channels)
    mixed[np.isnan(mixed)] = 0
    return bytes(mixed.round().clip(-32768, 32767).astype("<i2").tobytes())
