"""Mixes channels into one: their mean, except where that would cancel what they hold."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

FRAME = 512  # Samples. A live call is resumed at a whole number of frames.
_FADE = 128
_RAMP = (np.arange(_FADE, dtype=np.float32) + 1) / _FADE
_MEAN = -1  # In place of a channel's number.
_QUIETEST = 200_000  # The energy of a frame of speech at about -65 dB of full scale.
_REMEMBERED_FRAMES = 64
_PROOF = 4  # Frames that cancel in part. Spaced microphones give one now and then.


class Mixer:
    """Decides for each frame, and fades into the next one's mix. Chunks make no difference.

    A choice lasts for 2 s, through sounds too weak to tell from the noise. A `resumable` stream
    must give the same samples from whichever frame it starts at, so its frames stand alone.
    """

    def __init__(self, channels: int, resumable: bool) -> None:
        self._evidence = deque[int](maxlen=1 if resumable else _REMEMBERED_FRAMES)
        self._needed = 1 if resumable else _PROOF
        self._channel = _MEAN  # The last that was cancelled.
        self._waiting: Floats = np.empty((0, channels), np.float32)
        self._choices: list[int] = []  # Of the whole frame that waits, if there is one.

    def push(self, values: Floats) -> Floats:
        """[samples, channels] to [samples]."""
        if (channels := values.shape[1]) == 1:
            return values[:, 0]
        waiting = np.concatenate([self._waiting, values])
        frames = waiting[: len(waiting) // FRAME * FRAME].reshape(-1, FRAME, channels)
        choices = self._choices + self._choose(frames[len(self._choices) :])
        ready = frames[:-1]  # The last one fades into a frame that has yet to come.
        self._waiting, self._choices = waiting[len(ready) * FRAME :], choices[-1:]
        return _mix(ready, choices)

    def flush(self) -> Floats:
        count = len(self._waiting)
        padded = np.pad(self._waiting, ((0, -count % FRAME), (0, 0)))
        frames = padded.reshape(-1, FRAME, padded.shape[1])
        choices = self._choices + self._choose(frames[len(self._choices) :])
        return _mix(frames, choices + choices[-1:])[:count]

    def _choose(self, frames: Floats) -> list[int]:
        choices = []
        for evidence, channel in _find_cancelling(frames):
            self._evidence.append(evidence)
            self._channel = channel if evidence else self._channel
            choices.append(self._channel if sum(self._evidence) >= self._needed else _MEAN)
        return choices


def _find_cancelling(frames: Floats) -> list[tuple[int, int]]:
    """For each frame, the evidence that its channels cancel, and the first of those that do.

    The first and not the loudest, since equals would take turns and each would turn the wave over.
    All sums are of integers, so every machine gets the same.
    """
    steps = np.rint(frames * 32768).astype(np.int32).transpose(0, 2, 1)  # [frames, channels, time]
    # Sums of four, then their differences: 0.5 to 3 kHz, so that hum and hiss have little say.
    sums = steps[..., 0::4] + steps[..., 1::4] + steps[..., 2::4] + steps[..., 3::4]
    band = np.diff(sums).astype(np.int64, order="C")
    energies = (band * band).sum(axis=2)
    loudest, most = band[np.arange(len(band)), energies.argmax(axis=1)], energies.max(axis=1)
    left = (band.sum(axis=1) ** 2).sum(axis=1)
    evidence = np.where(10 * left < most, _PROOF, 2 * left < most) * (most > _QUIETEST)
    takes_part = 4 * abs((band * loudest[:, None]).sum(axis=2)) >= most[:, None]
    return list(zip(evidence.tolist(), takes_part.argmax(axis=1).tolist(), strict=True))


def _mix(frames: Floats, choices: list[int]) -> Floats:
    """`choices` has one more, for the frame that follows."""
    # FFmpeg's own mix would drop the fourth of six microphones, taking it for a subwoofer.
    mean: Floats = frames.sum(axis=2) / np.float32(frames.shape[2])
    if all(choice == _MEAN for choice in choices):
        return mean.ravel()
    mixed = _favour(choices[:-1], frames, mean)
    following = _favour(choices[1:], frames[:, -_FADE:], mean[:, -_FADE:])
    mixed[:, -_FADE:] += (following - mixed[:, -_FADE:]) * _RAMP
    return mixed.ravel()


def _favour(choices: list[int], frames: Floats, mean: Floats) -> Floats:
    """A chosen channel less half the mean: it stands out, and no other channel is lost."""
    chosen = np.array(choices, np.intp)
    favoured = frames[np.arange(len(frames)), :, chosen] - mean / 2
    return np.where(chosen[:, None] == _MEAN, mean, favoured)
