"""One run of tokens and its blocks: found in the prefix cache, shared, copied on write, or new."""

from dataclasses import dataclass, field, replace

from tokenloom_model.cache.layout import ONE_GROUP, CacheLayout, Full
from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool, Owner, block_key, blocks_for
from tokenloom_model.cache.table import NO_BLOCK, BlockTable


@dataclass(eq=False)
class Sequence(BlockTable):
    """There is no prefill or decode phase: `computed` chases the known tokens."""

    tokens: list[int]  # Only ever appended to.
    scope: bytes = b""  # Only sequences of one scope share blocks.
    unscored: range = range(0)  # The tokens whose log-probabilities are still wanted.
    computed: int = 0  # How many tokens are in the cache.
    blocks: list[int] = field(default_factory=list)  # For each 16 tokens, one for each group.
    layout: CacheLayout = ONE_GROUP
    rescaled: bool = False  # Whether its keys are those of a sequence past `rescale_after`.
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        """Whether earlier steps have computed all but its last token."""
        return 0 < self.computed == len(self.tokens) - 1

    @property
    def blocks_to_come(self) -> int:
        if (missing := self._missing(len(self.tokens))) <= 0:
            return 0
        return min(missing, max(self.layout.most_blocks(len(self.tokens)) - len(self.held), 1))

    def shareable_keys(self, pool: BlockPool) -> list[bytes]:
        """A window that moves on is counted as its own, wherever it starts."""
        length, step_tokens = len(self.tokens), self.layout.step_tokens
        return [
            self.key(index, group)
            for group, kind in enumerate(self.layout.groups)
            if kind.most_blocks(length, step_tokens) == blocks_for(length)
            for index in range(self._reusable_tokens // BLOCK_SIZE)
        ]

    def key(self, index: int, group: int = 0) -> bytes:
        """Names a group's block by its tokens and all those before it."""
        return self._hash(index) + group.to_bytes()

    def fork(self, token: int) -> "Sequence":
        """A continuation on the same blocks. The scheduler counts and copies them as needed."""
        copies = self.blocks.copy(), self.layout, self.rescaled, self._hashes.copy()
        return Sequence([*self.tokens, token], self.scope, range(0), self.computed, *copies)

    def for_guesses(self) -> "Sequence":
        """A copy to append draft tokens to. It borrows the blocks, and must publish none."""
        return replace(self, tokens=self.tokens.copy(), blocks=self.blocks.copy(), _hashes=[])

    def reuse_prefix(self, pool: BlockPool, owner: Owner) -> None:
        """Moves on to the end of the longest prefix for which the cache has all that is needed.

        It may be partly computed, since rows that prefill one prompt by turns pass one another.
        """
        kinds, first = self.layout.groups, self.computed // BLOCK_SIZE
        found, end = [], first
        gaps = [-1] * len(kinds)  # For each group, the last index at which it has no block.
        for index in range(first, self._reusable_tokens // BLOCK_SIZE):
            for group in range(len(kinds)):
                block = pool.find(self.key(index, group))
                found.append(NO_BLOCK if block is None else block)
                gaps[group] = index if block is None else gaps[group]
            position = (index + 1) * BLOCK_SIZE
            lacking = [
                k for k, gap in zip(kinds, gaps, strict=True) if gap >= k.first_block(position)
            ]
            if not lacking:
                end = index + 1
            elif Full() in lacking:
                break
        if end > first:
            self._adopt(pool, found[: (end - first) * len(kinds)], end * BLOCK_SIZE, owner)
        if owner is not None and self.computed and self.computed % BLOCK_SIZE == 0:
            self._take_tail(pool)

    def keep_tail(self, pool: BlockPool) -> None:
        """Leaves a finished sequence's part-filled blocks for the conversation's next turn."""
        end = self.computed
        if end > BLOCK_SIZE and end % BLOCK_SIZE and not self._must_copy(pool):
            tail = self.blocks[end // BLOCK_SIZE * len(self.layout.groups) :]
            for block, key in zip(tail, self._tail_keys(end), strict=False):
                pool.publish(block, key)

    def blocks_to_extend(self, pool: BlockPool, end: int) -> int:
        return self._missing(end) + self._must_copy(pool) * len(self.layout.groups)

    def extend(self, pool: BlockPool, end: int, owner: Owner) -> list[tuple[int, int]]:
        """Readies the blocks for the tokens up to `end`, which the step must then compute.

        Returns the blocks that it must first copy, each with its target.
        """
        copies = []
        for at in range(-len(self.layout.groups), 0) if self._must_copy(pool) else ():
            shared, self.blocks[at] = self.blocks[at], pool.take()
            pool.release([shared])
            copies.append((shared, self.blocks[at]))
        if end > len(self.blocks) // len(self.layout.groups) * BLOCK_SIZE:
            self.grow(pool, end)
        # Published before they are computed, so that rows which start in one step share a prompt.
        if end // BLOCK_SIZE > self.computed // BLOCK_SIZE:
            self._publish(pool, end, owner)
        return copies

    def room(self, pool: BlockPool) -> int:
        """The length that `grow` could reach."""
        return (len(self.blocks) + pool.available) // len(self.layout.groups) * BLOCK_SIZE

    def grow(self, pool: BlockPool, end: int) -> None:
        for _ in range(self._missing(end)):
            self.blocks.append(pool.take())

    def shrink(self, pool: BlockPool, end: int) -> None:
        kept = blocks_for(end) * len(self.layout.groups)
        pool.release(self.blocks[kept:])
        del self.blocks[kept:]

    def accept(self, pool: BlockPool, drafted: int, owner: Owner) -> None:
        """Counts draft tokens as computed, now that they are the sequence's own."""
        self._publish(pool, self.computed + drafted, owner)
        self.advance(pool, self.computed + drafted)

    def advance(self, pool: BlockPool, computed: int) -> None:
        """Also frees the blocks that have left their windows. The prefix cache may keep them."""
        self.computed = computed
        for group, kind in self.layout.windows:
            groups = len(self.layout.groups)
            at = (kind.first_block(computed) - 1) * groups + group
            while at >= 0 and self.blocks[at] != NO_BLOCK:
                pool.release([self.blocks[at]])
                self.blocks[at] = NO_BLOCK
                at -= groups

    def rescale(self, pool: BlockPool) -> None:
        """Starts again if it has outgrown the rotary table that its keys were made with."""
        if not self.rescaled and self.layout.rescales(len(self.tokens)):
            self.release(pool)
            self.rescaled, self._hashes = True, []

    def release(self, pool: BlockPool) -> None:
        pool.release(self.held)
        self.blocks, self.computed = [], 0

    @property
    def _reusable_tokens(self) -> int:
        """How many may come from the cache: those before any position whose logits are read."""
        return (self.unscored.start if self.unscored else len(self.tokens)) - 1

    def _missing(self, end: int) -> int:
        return blocks_for(end) * len(self.layout.groups) - len(self.blocks)

    def _must_copy(self, pool: BlockPool) -> bool:
        return self.computed % BLOCK_SIZE > 0 and pool.references(self.blocks[-1]) > 1

    def _hash(self, index: int) -> bytes:
        if not self._hashes:
            self._hashes.append(block_key(self.scope, [self.rescaled]))
        while len(self._hashes) <= index + 1:
            start = (len(self._hashes) - 1) * BLOCK_SIZE
            self._hashes.append(
                block_key(self._hashes[-1], self.tokens[start : start + BLOCK_SIZE])
            )
        return self._hashes[index + 1]

    def _tail_keys(self, end: int) -> list[bytes]:
        """Names the blocks that the tokens up to `end` fill only a part of."""
        index = end // BLOCK_SIZE
        digest = block_key(self._hash(index - 1), self.tokens[index * BLOCK_SIZE : end])
        return [digest + group.to_bytes() for group in range(len(self.layout.groups))]

    def _publish(self, pool: BlockPool, end: int, owner: Owner) -> None:
        groups = len(self.layout.groups)
        for at in range(self.computed // BLOCK_SIZE * groups, end // BLOCK_SIZE * groups):
            pool.publish(self.blocks[at], self.key(*divmod(at, groups)), owner)

    def _adopt(self, pool: BlockPool, found: list[int], computed: int, owner: Owner) -> None:
        """Takes those of the blocks that the token at `computed` attends to."""
        kinds = self.layout.groups
        first = self.computed // BLOCK_SIZE * len(kinds)
        blocks, old = self.blocks[:first] + found, self.held
        for group, kind in enumerate(kinds):
            gone = kind.first_block(computed)
            blocks[group : gone * len(kinds) : len(kinds)] = [NO_BLOCK] * gone
        self.blocks, self.computed = blocks, computed
        pool.share(self.held, owner)
        pool.release(old)

    def _take_tail(self, pool: BlockPool) -> None:
        most = min(self._reusable_tokens, self.computed + BLOCK_SIZE - 1)
        for end in range(most, self.computed, -1):
            if blocks := pool.take_found(self._tail_keys(end)):
                self.blocks += blocks
                self.advance(pool, end)
                return
