"""Whisper's log-mel spectrogram, with the same bits on any machine and device.

The Fourier transform multiplies int16 samples by a table of integers in float64, where every sum is
exact and so has no order. All that follows is single IEEE operations in a fixed order.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.scheduling.clips import CLIP_SAMPLES, SAMPLE_RATE

_WINDOW, _HOP = 400, 160
_HALF = _WINDOW // 2
_FRAMES = CLIP_SAMPLES // _HOP
_TABLE_SCALE = 2.0**29  # The window sums to 200, and 200 * 2**15 * 2**29 < 2**53.
_FLOOR, _RANGE = -10.0, 8.0  # In decades of power.


class LogMel:
    def __init__(self, mels: int, device: torch.device):
        offsets = np.arange(1, _HALF + 1)
        window = (1 - np.cos(2 * np.pi * offsets / _WINDOW)) / 2 * _TABLE_SCALE
        window[-1] /= 2  # The middle sample is its own mirror image, and is counted twice.
        angles = 2 * np.pi * (np.outer(np.arange(_HALF + 1), offsets) % _WINDOW) / _WINDOW
        self._cos, self._sin = (  # [bins, _HALF]
            torch.from_numpy(np.round(wave(angles) * window)).to(device)
            for wave in (np.cos, np.sin)
        )
        bins, weights = _banded(_mel_filters(mels))
        self._bins = torch.from_numpy(bins).to(device)
        self._weights = torch.from_numpy(weights).to(device)

    def __call__(self, samples: bytes) -> Tensor:
        """Takes little-endian int16, pads it to 30 s, and returns [frames, mels]."""
        power = self._power(np.frombuffer(samples, "<i2"))
        mel = power.new_zeros(self._bins.shape[1], power.shape[1])
        for bins, weights in zip(self._bins, self._weights, strict=True):
            mel += power.index_select(0, bins).mul_(weights[:, None])
        decades = _log10(mel.clamp_(min=10**_FLOOR))
        decades = functional.pad(decades.T, (0, 0, 0, _FRAMES - decades.shape[1]), value=_FLOOR)
        return (decades.maximum(decades.max() - _RANGE) + 4) * 0.25

    def _power(self, samples: np.ndarray) -> Tensor:
        """[bins, frames], without the frames that hold only padding."""
        count = min(_FRAMES, (len(samples) + _HALF) // _HOP + 1)
        padded = np.pad(np.pad(samples, (0, CLIP_SAMPLES - len(samples))), _HALF, mode="reflect")
        signal = torch.from_numpy(padded[: (count - 1) * _HOP + _WINDOW]).to(self._cos)
        frames = signal.unfold(0, _WINDOW, _HOP)
        # The window is symmetric and starts at zero, so a frame folds in two.
        early, late = frames[:, 1 : _HALF + 1], frames[:, _HALF:].flip(1)
        real, imaginary = (
            (table @ folded.T).float().mul_(1 / (_TABLE_SCALE * 2**15))
            for table, folded in ((self._cos, early + late), (self._sin, early - late))
        )
        return real.mul_(real).add_(imaginary.mul_(imaginary))


def _mel_filters(mels: int) -> np.ndarray:
    """[mels, bins]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    step = math.log(6.4) / 27
    scale = np.linspace(0, 15 + math.log(SAMPLE_RATE / 2 / 1000) / step, mels + 2)
    edges = np.where(scale < 15, scale * 200 / 3, 1000 * np.exp((scale - 15) * step))[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, SAMPLE_RATE / 2, _HALF + 1)
    triangles = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre))
    # The last triangle ends on the last bin, where a rounding error must not count as a weight.
    filters: np.ndarray = np.where(triangles > 1e-9, triangles, 0) * 2 / (high - low)
    return filters.astype(np.float32)


def _banded(filters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each filter's few bins and their weights, as [widest filter, mels]."""
    width = np.count_nonzero(filters, axis=1).max()
    bins = np.argsort(filters == 0, axis=1, kind="stable")[:, :width]
    return bins.T.copy(), np.take_along_axis(filters, bins, axis=1).T.copy()


def _log10(x: Tensor) -> Tensor:
    """Torch's own logarithm differs between instruction sets."""
    fraction, exponent = torch.frexp(x)  # The fraction is in [1/2, 1).
    s = (fraction - math.sqrt(0.5)) / (fraction + math.sqrt(0.5))
    square, series = s * s, torch.zeros_like(s)
    for power in (9, 7, 5, 3, 1):
        series.mul_(square).add_(2 / power / math.log(10))
    return series.mul_(s).add_((exponent.float() - 0.5).mul_(math.log10(2)))
