"""Finds, by loudness alone, where audio can be cut without cutting a word."""

import numpy as np
from numpy.typing import NDArray

from tokenloom_gateway.audio.samples import RATE, Samples

_FRAME = RATE // 50
_AUDIBLE = 30.0**2  # The power of a frame at about -60 dB of full scale.
_FAINT = 330.0**2  # -40 dB.
_QUIET = 0.01  # 20 dB under the loudest frame so far.
# In frames.
_LEAD_IN = 15
_GAP, _GAP_SEARCH = 10, 250
_LEAST_SOUND = 5
_PAUSE, _SHORT_PAUSE, _LONG_UTTERANCE = 30, 15, 400


def _power(samples: Samples) -> NDArray[np.float64]:
    frames = samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME).astype(np.float64)
    power: NDArray[np.float64] = frames.var(axis=1)  # A microphone's constant offset is no sound.
    return power


def is_steady(samples: Samples) -> bool:
    """Whether less than 0.1 s rises 6 dB over the usual level, as in silence, hiss or hum."""
    power = _power(samples)
    return not len(power) or int((power > 4 * np.median(power) + 1).sum()) < _LEAST_SOUND


def is_still(samples: Samples) -> bool:
    """Steady and faint, as an empty room is. Loud music can be steady too, and have words."""
    power = _power(samples)
    return is_steady(samples) and bool(power.sum() <= _FAINT * len(power))


def is_audible(samples: Samples) -> bool:
    return bool((_power(samples) > _AUDIBLE).any())


def leading_silence(samples: Samples) -> int:
    """How many samples can go, leaving a little room before the first sound."""
    audible = np.append(_power(samples) > _AUDIBLE, True)
    return max(int(audible.argmax()) - _LEAD_IN, 0) * _FRAME


def quietest_point(samples: Samples) -> int:
    """The middle of the quietest 0.2 s in the last 5 s. Of equals, the latest."""
    power = _power(samples)
    sums = np.convolve(power[-_GAP_SEARCH:], np.ones(_GAP), "valid")
    return (len(power) - int(sums[::-1].argmin()) - _GAP // 2) * _FRAME


def first_pause(samples: Samples) -> int | None:
    """The middle of the first pause: 0.6 s of quiet, or 0.3 s once 8 s have gone without one.

    Later samples never change the answer, so it does not depend on how they were sent.
    """
    power = _power(samples)
    loudest, frames = np.maximum.accumulate(power), np.arange(1, len(power) + 1)
    quiet = (power < loudest * _QUIET) & (loudest > _AUDIBLE)
    quiet_for = frames - np.maximum.accumulate(np.where(quiet, 0, frames))
    (ends,) = np.nonzero(quiet_for >= np.where(frames > _LONG_UTTERANCE, _SHORT_PAUSE, _PAUSE))
    return int(frames[ends[0]] - quiet_for[ends[0]] // 2) * _FRAME if len(ends) else None
