"""Hands out the blocks of the KV cache."""

BLOCK_SIZE = 16  # Tokens per block.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class BlockPool:
    """Reuses a freed block before a fresh one, since a block takes memory only once written."""

    def __init__(self, size: int):
        self.size = size
        self._fresh = 0  # No block from here on was ever used.
        self._freed: list[int] = []

    @property
    def available(self) -> int:
        return self.size - self._fresh + len(self._freed)

    def take(self) -> int:
        if self._freed:
            return self._freed.pop()
        assert self._fresh < self.size
        self._fresh += 1
        return self._fresh - 1

    def release(self, blocks: list[int]) -> None:
        self._freed += reversed(blocks)
