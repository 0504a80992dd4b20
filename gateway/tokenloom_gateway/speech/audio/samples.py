"""The one form that audio has behind the decoder: mono little-endian int16 at 16 kHz."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from tokenloom_gateway.speech.audio.mixing import Floats, Mixer

with contextlib.suppress(ImportError):  # `make gpu-check` serves text on hosts without PyAV.
    import av

RATE = 16_000
SAMPLE_BYTES = 2
Samples = NDArray[np.int16]

_FILTER_REACH = 16  # Of FFmpeg's resampler to each side, in samples at the lower of its two rates.


def from_bytes(data: bytes) -> Samples:
    return np.frombuffer(data, "<i2")


class Converter:
    def __init__(self, block: int | None, start: float | None = None) -> None:
        """Samples are held back until there is a `block` of them, which is cheaper.

        A stream with a `start` can be resumed: from that time on, it gives the samples of one that
        started a whole number of `mixing.FRAME`s before.
        """
        self._block = block
        self._start = start
        self.seconds = 0.0  # Pushed so far.
        self._form: tuple[str, str, int] | None = None
        self._conversion: _Conversion | None = None

    def push(self, frame: av.AudioFrame) -> bytes:
        self.seconds += frame.samples / frame.sample_rate
        before = b""
        # Files that were joined end to end can change form midway.
        form = (frame.format.name, frame.layout.name, frame.sample_rate)
        if form != self._form or not self._conversion:
            before = self.flush()
            self._form, self._conversion = form, _Conversion(frame, self._block, self._start)
        frame.pts = None
        return before + self._conversion.push(frame)

    def pause(self, seconds: float) -> Iterator[bytes]:
        yield self.flush()
        self.seconds += seconds
        for left in range(round(seconds * RATE), 0, -RATE):
            yield bytes(min(left, RATE) * SAMPLE_BYTES)

    def flush(self) -> bytes:
        conversion, self._conversion = self._conversion, None
        return conversion.flush() if conversion else b""


class _Conversion:
    """Of frames that are all in the form of the first."""

    def __init__(self, first: av.AudioFrame, block: int | None, start: float | None) -> None:
        # In float32 the resampler's sums would follow the processor's vector width.
        exact = "dblp" if first.format.packed.name in ("flt", "dbl") else "s32p"
        options = {} if first.sample_rate == RATE else {"internal_sample_fmt": exact}
        self._resampler = av.AudioResampler("flt", rate=RATE, frame_size=block, options=options)
        self._channels = first.layout.nb_channels
        self._nothing: Floats = np.empty((0, self._channels), np.float32)
        self._mixer = Mixer(self._channels, resumable=start is not None)
        self._to_skip = self._advance = 0
        if start is not None and first.sample_rate != RATE:
            self._align(first, Fraction(start))

    def _align(self, first: av.AudioFrame, start: Fraction) -> None:
        """Makes the samples independent of where the stream starts, in two ways.

        The resampler starts at the last moment at which both rates have a sample. And its output
        is moved ahead by the filter's reach, 1 or 2 ms, so that none is made of earlier input.
        """
        rate = first.sample_rate
        index = round(start * rate)
        padding = index % (rate // math.gcd(rate, RATE))
        self._advance = math.ceil((_FILTER_REACH + 2) * RATE / min(rate, RATE))
        self._to_skip = round(start * RATE) - (index - padding) * RATE // rate + self._advance
        if padding:
            frame = av.AudioFrame(first.format.name, first.layout.name, padding)
            frame.sample_rate, frame.time_base = rate, first.time_base
            frame.planes[0].update(bytes(frame.planes[0].buffer_size))
            self._resample(frame)

    def push(self, frame: av.AudioFrame) -> bytes:
        values = self._resample(frame)
        return _to_bytes(self._mixer.push(values)) if len(values) else b""

    def flush(self) -> bytes:
        rest = np.pad(self._resample(None), ((0, max(self._advance - self._to_skip, 0)), (0, 0)))
        return _to_bytes(self._mixer.push(rest)) + _to_bytes(self._mixer.flush())

    def _resample(self, frame: av.AudioFrame | None) -> Floats:
        """[samples, channels], from -1 to 1."""
        if not (data := b"".join(map(packed_bytes, self._resampler.resample(frame)))):
            return self._nothing
        values = np.frombuffer(data, np.float32).reshape(-1, self._channels)
        skipped = min(self._to_skip, len(values))
        self._to_skip -= skipped
        values = values[skipped:].clip(-1, 1)
        values[np.isnan(values)] = 0
        return values


def packed_bytes(frame: av.AudioFrame) -> bytes:
    """Of a frame whose channels are interleaved, without the plane's padding."""
    return bytes(frame.planes[0])[: frame.samples * frame.layout.nb_channels * frame.format.bytes]


def _to_bytes(values: Floats) -> bytes:
    return bytes((values * 32768).round().clip(-32768, 32767).astype("<i2").tobytes())
