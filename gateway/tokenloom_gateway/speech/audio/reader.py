"""Reads bytes in order, and can look ahead, from a file or a pipe."""

from collections.abc import Callable
from typing import Any

_BLOCK_BYTES = 1 << 16
_MAX_AHEAD_BYTES = 8 << 20  # Room for a header with cover art.


class Reader:
    def __init__(
        self, source: Any, offset: int = 0, watcher: Callable[[bytes], None] | None = None
    ) -> None:
        """The `watcher` is shown every byte as it comes from the source."""
        self.offset = offset
        self._source = source
        self._watcher = watcher
        self._ahead = bytearray()

    def peek_at(self, distance: int, count: int) -> bytes:
        """Waits for all of them. There are fewer only at the end, and none too far ahead."""
        if distance + count > _MAX_AHEAD_BYTES:
            return b""
        while len(self._ahead) < distance + count and self._fill():
            pass
        return bytes(self._ahead[distance : distance + count])

    def peek(self, count: int) -> bytes:
        """Waits for one byte only."""
        if not self._ahead:
            self._fill()
        return bytes(self._ahead[:count])

    def read(self, count: int) -> bytes:
        data = self.peek(count)
        del self._ahead[: len(data)]
        self.offset += len(data)
        return data

    def skip(self, count: int) -> None:
        while count > 0 and (data := self.read(min(count, _BLOCK_BYTES))):
            count -= len(data)

    def _fill(self) -> bool:
        data: bytes = self._source.read(_BLOCK_BYTES)
        self._ahead += data
        if self._watcher:
            self._watcher(data)
        return bool(data)
