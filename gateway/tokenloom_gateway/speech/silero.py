"""Silero's voice-activity model in NumPy, with the same bits on any machine.

Both sides of each matrix product are rounded to 22 bits, so that every sum is exact in float64 and
has no order. The sigmoid is a table, and all else is single IEEE operations.
"""

import functools
from importlib.metadata import distribution

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from tokenloom_gateway.speech.audio.samples import Samples

Floats = NDArray[np.float64]

FRAME = 512  # Samples that get one probability: 32 ms.
_WEIGHTS = "silero_vad/data/silero_vad_16k.safetensors"  # Importing the package would load torch.
_CONTEXT, _FFT, _HIDDEN = 64, 256, 128
_HALF = _FFT // 2
_STEPS_AND_STRIDES = ((4, 1), (4, 2), (2, 2), (1, 1))
# A frame, its context and its mirrored end make four overlapping windows. Each is weighted
# symmetrically and starts at zero, so it folds in two: these index its halves.
_PADDED = np.pad(np.arange(_CONTEXT + FRAME), (0, _CONTEXT), "reflect")
_EARLY, _LATE = (
    _PADDED[np.add.outer(np.arange(4) * _HALF, half).ravel()]
    for half in (np.arange(1, _HALF + 1), np.arange(_FFT - 1, _HALF - 1, -1))
)
_STATE_BYTES = 8 * (_CONTEXT + 2 * _HIDDEN)
_BITS = 22  # Twice this, and 9 for a sum of up to 512 products, are float64's 53.
_ENTRIES, _REACH = 2048, 16  # The table has so many to a unit, and so many units a side.
_E_TO_ONE_ENTRY = 1.0004884004786945
_MIDDLE = _ENTRIES * _REACH + 0.5  # With it, truncating rounds to the nearest entry.


class _Linear:
    def __init__(self, weight: Floats, bias: Floats | float = 0.0):
        """Takes [outputs, inputs]."""
        self.weight = np.ascontiguousarray(_rounded(weight).T)
        self._bias = bias

    def __call__(self, x: Floats) -> Floats:
        y = _rounded(x) @ self.weight
        y += self._bias
        return y


def _convolution(weight: Floats, bias: Floats, steps: int, stride: int) -> _Linear:
    """Of three taps, as one matrix over a frame's few steps laid end to end."""
    taps = [np.eye(steps, k=tap - 1)[::stride] for tap in range(3)]
    banded = np.sum([np.kron(taps[tap], weight[:, :, tap]) for tap in range(3)], axis=0)
    return _Linear(banded, np.tile(bias, len(taps[0])))


class _Model:
    def __init__(self) -> None:
        path = str(distribution("silero-vad").locate_file(_WEIGHTS))
        stored = {name: each.astype(np.float64) for name, each in load_file(path).items()}
        waves = stored["stft_conv.weight"][:, 0, 1 : _HALF + 1] / 32768
        waves[:, -1] /= 2  # The middle sample is in both halves.
        self.cos, self.sin = (_Linear(each).weight for each in np.split(waves, 2))
        self.convolutions = [
            _convolution(stored[f"conv{number}.weight"], stored[f"conv{number}.bias"], *shape)
            for number, shape in enumerate(_STEPS_AND_STRIDES, 1)
        ]
        self.output = _Linear(stored["final_conv.weight"][:, :, 0], stored["final_conv.bias"])
        # The gates are counted in entries of the table. The third is tanh(x) = 2 sigmoid(2x) - 1.
        scale = np.repeat([1, 1, 2, 1], _HIDDEN) * _ENTRIES
        bias = stored["lstm_cell.bias_ih"] + stored["lstm_cell.bias_hh"]
        self.gates = _Linear(stored["lstm_cell.weight_ih"] * scale[:, None], bias * scale + _MIDDLE)
        self.recurrence = _Linear(stored["lstm_cell.weight_hh"] * scale[:, None]).weight / 2**_BITS
        powers = np.cumprod(np.full(_ENTRIES * _REACH, _E_TO_ONE_ENTRY))
        self.sigmoid = np.concatenate([1 / (1 + powers[::-1]), [0.5], powers / (1 + powers)])
        self.tanh = 2 * self.sigmoid - 1  # Of half the sigmoid's argument.


_model = functools.cache(_Model)


def is_state(data: bytes) -> bool:
    return len(data) == _STATE_BYTES and bool((np.abs(np.frombuffer(data, "<f8")) < 2**31).all())


class Detector:
    """Listens to one run of audio, which may come in any pieces."""

    def __init__(self, state: bytes = b""):
        """With another's `state`, it goes on where that one was."""
        values = np.frombuffer(state or bytes(_STATE_BYTES), "<f8")
        before, self._hidden, self._cell = np.split(values, [_CONTEXT, _CONTEXT + _HIDDEN])
        self._before = before.astype(np.int16)

    @property
    def state(self) -> bytes:
        return np.concatenate([self._before, self._hidden, self._cell]).astype("<f8").tobytes()

    def probabilities(self, samples: Samples) -> Floats:
        """The chance of speech in each of the next frames. Takes whole frames, at least one."""
        model, joined = _model(), np.concatenate([self._before, samples])
        self._before = joined[-_CONTEXT:]
        frames = np.lib.stride_tricks.sliding_window_view(joined, _CONTEXT + FRAME)[::FRAME]
        hidden = self._recur(model, model.gates(_features(model, frames)))
        logits = model.output(np.maximum(hidden, 0) / 2**_BITS)[:, 0]
        return model.sigmoid.take((logits * _ENTRIES + _MIDDLE).astype(np.intp), mode="clip")

    def _recur(self, model: _Model, inputs: Floats) -> Floats:
        """The LSTM. Takes [frames, gates] and returns [frames, hidden], times 2 ** _BITS."""
        outputs = np.empty((len(inputs), _HIDDEN))
        hidden, cell = self._hidden, self._cell
        gates = np.empty(4 * _HIDDEN)
        write, keep, new, read = gates.reshape(4, -1)
        for given, output in zip(inputs, outputs, strict=True):
            entries = (hidden.dot(model.recurrence) + given).astype(np.intp)
            model.sigmoid.take(entries, mode="clip", out=gates)
            cell = keep * cell + write * (2 * new - 1)
            shown = model.tanh.take((cell * (2 * _ENTRIES) + _MIDDLE).astype(np.intp), mode="clip")
            hidden = np.rint(read * shown * 2**_BITS, out=output)
        self._hidden, self._cell = hidden, cell
        return outputs


def _features(model: _Model, frames: Samples) -> Floats:
    """Takes [frames, samples] and returns [frames, hidden]."""
    early, late = (
        frames.take(half, axis=1).reshape(-1, _HALF).astype(np.float64) for half in (_EARLY, _LATE)
    )
    real, imaginary = (early + late) @ model.cos, (early - late) @ model.sin  # Whole already.
    x: Floats = np.sqrt(real * real + imaginary * imaginary).reshape(len(frames), -1)
    for convolution in model.convolutions:
        x = np.maximum(convolution(x), 0)
    return x


def _rounded(rows: Floats) -> Floats:
    """Each row becomes whole multiples of one power of two, none more than 2 ** _BITS of it."""
    unit = np.ldexp(1.0, np.frexp(np.abs(rows).max(axis=1, keepdims=True))[1] - _BITS)
    rounded: Floats = rows * (1 / unit)
    np.rint(rounded, out=rounded)
    rounded *= unit
    return rounded
