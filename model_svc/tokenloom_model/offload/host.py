"""Blocks in the host's memory, which a GPU reads back far sooner than it computes them."""

import threading
from collections import OrderedDict

from tokenloom_model.offload.disk import Bytes


class HostStore:
    """Keeps those that were used last. Any thread may call it."""

    def __init__(self, blocks: int):
        self._most = blocks
        self._blocks: OrderedDict[bytes, Bytes] = OrderedDict()
        self._lock = threading.Lock()

    def has(self, key: bytes) -> bool:
        return key in self._blocks

    def read(self, key: bytes) -> Bytes | None:
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
            return self._blocks.get(key)

    def write(self, key: bytes, block: Bytes) -> None:
        with self._lock:
            self._blocks[key] = block
            while len(self._blocks) > self._most:
                self._blocks.popitem(last=False)
