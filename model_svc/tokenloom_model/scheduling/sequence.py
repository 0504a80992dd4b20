"""One run of tokens and its place in the cache."""

from dataclasses import dataclass, field

from tokenloom_model.cache.pool import BLOCK_SIZE, block_key


@dataclass(eq=False)
class Sequence:
    """There is no prefill or decode phase: `computed` chases the known tokens."""

    tokens: list[int]  # Only ever appended to.
    scope: bytes = b""  # Only sequences of one scope share blocks.
    unscored: range = range(0)  # The tokens whose log-probabilities are still wanted.
    computed: int = 0  # How many tokens are in the cache.
    blocks: list[int] = field(default_factory=list)
    _keys: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        """Whether earlier steps have computed all but its last token."""
        return 0 < self.computed == len(self.tokens) - 1

    @property
    def reusable_tokens(self) -> int:
        """How many may come from the cache: those before any position whose logits are read."""
        return (self.unscored.start if self.unscored else len(self.tokens)) - 1

    @property
    def reusable_blocks(self) -> int:
        return self.reusable_tokens // BLOCK_SIZE

    def key(self, block: int) -> bytes:
        while len(self._keys) <= block:
            start = len(self._keys) * BLOCK_SIZE
            previous = self._keys[-1] if self._keys else self.scope
            self._keys.append(block_key(previous, self.tokens[start : start + BLOCK_SIZE]))
        return self._keys[block]

    def tail_key(self, end: int) -> bytes:
        """Names the block that the tokens up to `end` fill only a part of."""
        block = end // BLOCK_SIZE
        previous = self.key(block - 1) if block else self.scope
        return block_key(previous, self.tokens[block * BLOCK_SIZE : end])

    def fork(self, token: int) -> "Sequence":
        """A continuation on the same blocks. The scheduler counts and copies them as needed."""
        return Sequence(
            [*self.tokens, token],
            self.scope,
            computed=self.computed,
            blocks=self.blocks.copy(),
            _keys=self._keys.copy(),
        )
