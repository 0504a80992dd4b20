"""Moves a block's bytes between the KV cache and the host, by way of a copy on the device.

The engine's thread only copies within the device, in order with its steps, so no block is held or
locked meanwhile. Another thread does the slow part, on a stream of its own.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokenloom_model.offload.disk import Bytes

_STAGED_BYTES = 128 << 20


class Transfers:
    def __init__(self, stores: Sequence[Tensor]):
        """Each of the `stores` has a part of every block: [blocks, ...]."""
        self.form = [(tuple(store.shape[1:]), str(store.dtype)) for store in stores]
        self._stores = [store.flatten(1).view(torch.uint8) for store in stores]
        self._sizes = [store.shape[1] for store in self._stores]
        self.block_bytes = sum(self._sizes)
        self.most_staged = max(2, _STAGED_BYTES // self.block_bytes)  # For each queue of copies.
        self._device = stores[0].device
        self._api = torch.get_device_module(self._device)
        self._side = self._api.Stream(device=self._device) if self._on_gpu else self._api.Stream()

    @property
    def _on_gpu(self) -> bool:
        return self._device.type == "cuda"

    @torch.inference_mode()
    def copy_out(self, block: int) -> Callable[[], Bytes]:
        """For the engine's thread. Another calls the result, once."""
        staged, copied = torch.cat([store[block] for store in self._stores]), self._api.Event()
        copied.record(self._api.current_stream(self._device))

        def download() -> Bytes:
            copied.synchronize()
            with self._api.stream(self._side):
                return staged.cpu().numpy()

        return download

    def upload(self, data: Bytes) -> Tensor:
        """For another thread. It returns once the bytes are on the device."""
        with self._api.stream(self._side):
            return torch.from_numpy(data).to(self._device)

    @torch.inference_mode()
    def copy_in(self, block: int, staged: Tensor) -> None:
        """For the engine's thread."""
        for store, part in zip(self._stores, torch.split(staged, self._sizes), strict=True):
            store[block] = part
        if self._on_gpu:  # Or the next upload could get its memory before this copy has run.
            staged.record_stream(self._api.current_stream(self._device))
