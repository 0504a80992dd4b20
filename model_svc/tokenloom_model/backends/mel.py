"""The logarithm of a signal's power in mel bands, with the same bits on any machine and device.

The Fourier transform multiplies int16 samples by a table of integers in float64, where every sum is
exact and so has no order. All that follows is single IEEE operations in a fixed order.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

WINDOW, HOP = 400, 160
HALF = WINDOW // 2
TABLE_SCALE = 2.0**29  # The window sums to 200, and 200 * 2**15 * 2**29 < 2**53.
FLOOR = -10.0  # In decades of power.


@dataclass(frozen=True)
class MelBank:
    # [HALF + 1 bins, HALF]: the window times a wave, from a frame's second sample to its middle.
    # Bin HALF - k is bin k with every other sign changed.
    cos: Tensor
    sin: Tensor
    # [widest filter, mels]: each filter's few bins, and their weights.
    bins: Tensor
    weights: Tensor


def mel_decades(signal: Tensor, bank: MelBank) -> Tensor:
    """The specification of `Ops.mel_decades`."""
    frames = signal.to(bank.cos).unfold(0, WINDOW, HOP)
    # The window is symmetric and starts at zero, so a frame folds in two.
    early, late = frames[:, 1 : HALF + 1], frames[:, HALF:].flip(1)
    real, imaginary = (
        (table @ folded.T).float().mul_(1 / (TABLE_SCALE * 2**15))
        for table, folded in ((bank.cos, early + late), (bank.sin, early - late))
    )
    power = real.mul_(real).add_(imaginary.mul_(imaginary))  # [bins, frames]
    mel = power.new_zeros(bank.bins.shape[1], power.shape[1])
    for bins, weights in zip(bank.bins, bank.weights, strict=True):
        mel += power.index_select(0, bins).mul_(weights[:, None])
    return _log10(mel.clamp_(min=10**FLOOR)).T.contiguous()


def _log10(x: Tensor) -> Tensor:
    """Torch's own logarithm differs between instruction sets."""
    fraction, exponent = torch.frexp(x)  # The fraction is in [1/2, 1).
    s = (fraction - math.sqrt(0.5)) / (fraction + math.sqrt(0.5))
    square, series = s * s, torch.zeros_like(s)
    for power in (9, 7, 5, 3, 1):
        series.mul_(square).add_(2 / power / math.log(10))
    return series.mul_(s).add_((exponent.float() - 0.5).mul_(math.log10(2)))
