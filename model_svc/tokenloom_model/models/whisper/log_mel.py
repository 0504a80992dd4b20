"""Whisper's log-mel spectrogram."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.backends.mel import FLOOR, HALF, HOP, TABLE_SCALE, WINDOW, MelBank
from tokenloom_model.backends.ops import Ops
from tokenloom_model.cache.clip import CLIP_SAMPLES, SAMPLE_RATE

_FRAMES = CLIP_SAMPLES // HOP
_RANGE = 8.0  # In decades of power.


class LogMel:
    def __init__(self, mels: int, ops: Ops[Any, Any]):
        offsets = np.arange(1, HALF + 1)
        window = (1 - np.cos(2 * np.pi * offsets / WINDOW)) / 2 * TABLE_SCALE
        window[-1] /= 2  # The middle sample is its own mirror image, and is counted twice.
        angles = 2 * np.pi * (np.outer(np.arange(HALF + 1), offsets) % WINDOW) / WINDOW
        waves = (np.round(wave(angles) * window) for wave in (np.cos, np.sin))
        arrays = *waves, *_banded(_mel_filters(mels))
        self.bank = MelBank(*(torch.from_numpy(each).to(ops.device) for each in arrays))
        self._ops = ops

    def __call__(self, samples: bytes) -> Tensor:
        """Takes little-endian int16, pads it to 30 s, and returns [frames, mels]."""
        count, signal = frames_with_sound(samples), np.frombuffer(samples, "<i2")
        padded = np.pad(np.pad(signal, (0, CLIP_SAMPLES - len(signal))), HALF, mode="reflect")
        sounding = torch.from_numpy(padded[: (count - 1) * HOP + WINDOW]).to(self._ops.device)
        decades = self._ops.mel_decades(sounding, self.bank)
        decades = functional.pad(decades, (0, 0, 0, _FRAMES - count), value=FLOOR)
        return decades.clamp_(min=decades.max() - _RANGE).add_(4).mul_(0.25)


def frames_with_sound(samples: bytes) -> int:
    """All later frames hold only padding, and are alike."""
    return min(_FRAMES, (len(samples) // 2 + HALF) // HOP + 1)


def _mel_filters(mels: int) -> np.ndarray:
    """[mels, bins]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    step = math.log(6.4) / 27
    scale = np.linspace(0, 15 + math.log(SAMPLE_RATE / 2 / 1000) / step, mels + 2)
    edges = np.where(scale < 15, scale * 200 / 3, 1000 * np.exp((scale - 15) * step))[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, SAMPLE_RATE / 2, HALF + 1)
    triangles = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre))
    # The last triangle ends on the last bin, where a rounding error must not count as a weight.
    filters: np.ndarray = np.where(triangles > 1e-9, triangles, 0) * 2 / (high - low)
    return filters.astype(np.float32)


def _banded(filters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each filter's few bins and their weights, as [widest filter, mels]."""
    width = np.count_nonzero(filters, axis=1).max()
    bins = np.argsort(filters == 0, axis=1, kind="stable")[:, :width]
    return bins.T.copy(), np.take_along_axis(filters, bins, axis=1).T.copy()
