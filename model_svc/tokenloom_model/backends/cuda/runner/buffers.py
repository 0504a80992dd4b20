"""The memory through which a step reaches the device and its results come back."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor


class Mirror:
    """32-bit words on the device, and as many in pinned memory. Copies do not wait."""

    def __init__(self, words: int, device: torch.device):
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=device.type == "cuda")
        self.on_host = self._host.numpy()
        self.on_device = torch.zeros(words, dtype=torch.int32, device=device)

    def upload(self, words: int) -> None:
        self.on_device[:words].copy_(self._host[:words], non_blocking=True)

    def download(self, words: int) -> None:
        self._host[:words].copy_(self.on_device[:words], non_blocking=True)

    def wait(self) -> None:
        """Until the device has done all it was given. Other threads run meanwhile."""
        if self.on_device.is_cuda:
            torch.cuda.current_stream(self.on_device.device).synchronize()


class Inputs(Mirror):
    """Named arrays at fixed addresses, then a tail of which only the part in use is sent."""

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
