"""The memory through which a step reaches the device and its results come back."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Words = NDArray[np.int32]


class Mirror:
    """32-bit words on the device, and as many in pinned memory. Copies do not wait."""

    def __init__(self, words: int, device: torch.device):
        on_gpu = device.type == "cuda"
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=on_gpu)
        self.on_host = self._host.numpy()
        self.on_device = torch.zeros(words, dtype=torch.int32, device=device)
        self._copied = torch.cuda.Event() if on_gpu else None  # type: ignore[no-untyped-call]

    def upload(self, words: int) -> None:
        self._copy(self._host[:words], self.on_device[:words])

    def download(self, words: int) -> None:
        self._copy(self.on_device[:words], self._host[:words])

    def wait(self) -> None:
        """Until the last copy is done, but not what came after. Other threads run meanwhile."""
        if self._copied:
            self._copied.synchronize()

    def _copy(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source, non_blocking=True)
        if self._copied:
            self._copied.record()


class Inputs(Mirror):
    """Named arrays at fixed addresses, then a tail of which only the part in use is sent.

    Call `wait` before writing to it.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], tail: int, device: torch.device):
        self.tail_start = sum(map(math.prod, shapes.values()))
        super().__init__(self.tail_start + tail, device)
        self.host, self.device = {}, dict[str, Tensor]()
        start = 0
        for name, shape in {**shapes, "tail": (tail,)}.items():
            end = start + math.prod(shape)
            self.host[name] = self.on_host[start:end].reshape(shape)
            self.device[name] = self.on_device[start:end].view(shape)
            start = end

    def put(self, at: int, data: bytes) -> int:
        """Returns where the data ends."""
        end = at + len(data) // 4
        self.on_host[at:end] = np.frombuffer(data, np.int32)
        return end
