"""Records a forward pass's kernel calls once, and then makes them all in one call from Python.

That saves the interpreter's time between kernels, and the wait for the GIL after each.
"""

import ctypes
import math
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenloom_model.backends.cpu.library import KERNELS
from tokenloom_model.backends.ops import FlatBatch

_CALL_WORDS = 12  # `Call` in replay.h.
_SIZES = "TSWGR"  # The library's codes, and R for a T that counts only the wanted rows.


class KernelsOnly(TorchFunctionMode):
    """Torch's own operations are not recorded, so a replay would silently leave them out."""

    _HARMLESS = frozenset({"shape", "__len__", "data_ptr", "empty", "view"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name not in self._HARMLESS:
            raise NotImplementedError(
                f"a model's forward pass calls torch's {name}, which the CPU cannot "
                "replay; compute through the back end's operations"
            )
        return func(*args, **kwargs or {})


class Recording:
    """Stands in for the library and for `torch.empty`."""

    def __init__(self, kernels: ctypes.CDLL, batch: FlatBatch):
        self.calls: list[list[int]] = []
        self.variables: list[tuple[int, int]] = []  # A word of the calls, and what belongs there.
        self.buffers: list[Tensor] = []
        self._kernels = kernels
        self._tokens = batch.token_ids.shape[0]
        self._addresses = _values(batch)[len(_SIZES) :]
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return partial(self._add, name)

    def empty(self, *shape: int) -> Tensor:
        """A buffer is used again once the model has dropped the tensor on it."""
        spare = self._spare[math.prod(shape)]
        if not spare:
            self.buffers.append(torch.empty(math.prod(shape)))
            spare.append(self.buffers[-1])
        buffer = spare.pop()
        tensor = buffer.view(shape)
        weakref.finalize(tensor, spare.append, buffer).atexit = False
        return tensor

    def _add(self, name: str, *arguments: int | float | None) -> None:
        kernel = getattr(self._kernels, f"{name}_replayed")
        words = [ctypes.cast(kernel, ctypes.c_void_p).value or 0]
        for code, value in zip(KERNELS[name], arguments, strict=True):
            word = len(self.calls) * _CALL_WORDS + len(words)
            if code in _SIZES:
                size = "R" if code == "T" and value != self._tokens else code
                self.variables.append((word, _SIZES.index(size)))
            elif code == "p" and value in self._addresses:
                self.variables.append((word, len(_SIZES) + self._addresses.index(int(value))))
            bits = struct.unpack("q", struct.pack("d", value))[0] if code == "f" else value
            words.append(int(bits or 0))
        self.calls.append(words + [0] * (_CALL_WORDS - len(words)))


class Replay:
    """One recording serves every batch up to its size. A larger batch has another made."""

    def __init__(self, kernels: ctypes.CDLL, record: Callable[[Recording, FlatBatch], Tensor]):
        self._kernels = kernels
        self._record = record
        self._result = torch.empty(0)

    def __call__(self, batch: FlatBatch) -> Tensor:
        """All its batches have the same optional parts."""
        values = _values(batch)
        if (tokens := values[0]) > self._result.shape[0]:
            self._prepare(1 << (tokens - 1).bit_length(), batch)
        self._words[self._places] = np.array(values)[self._sources]
        self._kernels.tl_replay(self._address, len(self._words) // _CALL_WORDS)
        return self._result[: values[_SIZES.index("R")]]

    def _prepare(self, tokens: int, like: FlatBatch) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32)

        def batch_of(count: int) -> FlatBatch:
            return FlatBatch(zeros(count), zeros(count), zeros(2), table)

        table = zeros(1, 1)
        batch = replace(
            batch_of(tokens + 1),  # One token is not wanted, so that T is not R.
            wanted=zeros(tokens),
            rotary_rows=zeros(tokens + 1),
            segments=None if like.segments is None else zeros(1, like.segments.shape[1]),
            wanted_batch=like.wanted_batch and batch_of(tokens),
        )
        if like.adapters is not None:
            batch = replace(batch, adapters=zeros(tokens + 1), wanted_adapters=zeros(tokens))
        recording = Recording(self._kernels, batch)
        self._result = self._record(recording, batch)
        self._buffers = recording.buffers
        self._words = np.array(recording.calls, np.int64).ravel()
        self._address = self._words.ctypes.data
        self._places, self._sources = np.array(recording.variables).T.copy()


def _values(batch: FlatBatch) -> list[int]:
    """The sizes, and then the addresses."""
    assert batch.wanted is not None
    tensors = [batch.token_ids, batch.positions, batch.starts, batch.block_table, batch.wanted]
    tensors.append(batch.rotary_positions)
    optional = batch.segments, batch.adapters, batch.wanted_adapters
    tensors += [each for each in optional if each is not None]
    if wanted := batch.wanted_batch:
        tensors += [wanted.token_ids, wanted.positions, wanted.starts]
    segments = 0 if batch.segments is None else batch.segments.shape[0]
    sizes = *batch.token_ids.shape, *batch.block_table.shape, segments, *batch.wanted.shape
    return [*sizes, *(tensor.data_ptr() for tensor in tensors)]
