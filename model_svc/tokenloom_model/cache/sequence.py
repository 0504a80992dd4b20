"""One run of tokens and its blocks: found in the prefix cache, shared, copied on write, or new."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tokenloom_model.cache.layout import ONE_GROUP, CacheLayout, Full
from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool, Owner, block_key, blocks_for
from tokenloom_model.cache.state import State, snapshot_positions
from tokenloom_model.cache.table import NO_BLOCK, BlockTable, Ints, ints


@dataclass(eq=False)
class Sequence(BlockTable):
    """There is no prefill or decode phase: `computed` chases the known tokens."""

    # Only ever appended to. While a step that draws it is under way, the last may be a placeholder.
    tokens: list[int]
    scope: bytes = b""  # Only sequences of one scope share blocks.
    unscored: range = range(0)  # The tokens whose log-probabilities are still wanted.
    computed: int = 0  # How many tokens are in the cache.
    blocks: Ints = field(default_factory=ints)  # For each 16 tokens, one for each group.
    layout: CacheLayout = ONE_GROUP
    rotary_offset: int = 0  # `rescale_after`, once its keys are those of a sequence past that.
    _hashes: list[bytes] = field(default_factory=list)
    adopted: bool = False  # Whether it has computed nothing since it took others' blocks.
    state: State | None = None  # Set: the model has recurrent layers. It is a table of its own.
    # So many tokens' keys came from the cache. It still computes those past its state's snapshot,
    # and writes the same keys into the same shared blocks.
    _found: int = 0
    prompt_length: int = 0  # Later prompts part from it there or before, or at its very end.
    # Whether each step computes the token that the one before drew. That may not be known when the
    # step is planned, so its blocks are published only afterwards.
    streaming: bool = False
    _history: Ints = field(default_factory=ints)
    whole: bool = False  # Set: all its tokens are computed in one step, and it shares no block.

    def lay_out(self, layout: CacheLayout, prompt_length: int) -> None:
        """Call it before it takes any block."""
        self.layout, self.prompt_length = layout, prompt_length
        self.state = State(layout.state_blocks) if layout.state_blocks else None

    @property
    def tables(self) -> list[BlockTable]:
        return [self, self.state] if self.state else [self]

    @property
    def rescaled(self) -> bool:
        return self.rotary_offset > 0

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
        if self.whole:
            return 0
        return (self.unscored.start if self.unscored else len(self.tokens)) - 1

    @property
    def blocks_to_come(self) -> int:
        if (missing := self._missing(len(self.tokens))) <= 0:
            return 0
        return min(missing, max(self.layout.most_blocks(len(self.tokens)) - len(self.held), 1))

    def history(self) -> Ints:
        """Its tokens, in one array that each call brings up to date."""
        self._history.extend(self.tokens[len(self._history) :])
        return self._history

    def up_to(self, length: int) -> "Sequence":
        """Its first tokens, to ask what follows them. They share a history, which may be longer."""
        return Sequence(self.tokens[:length], _history=self._history)

    def shareable_keys(self, pool: BlockPool) -> list[bytes]:
        """A window that moves on is counted as its own, wherever it starts."""
        if self.state and not self._shares_ahead:
            return []
        length, step_tokens = len(self.tokens), self.layout.step_tokens
        return [
            self.key(index, group)
            for group, kind in enumerate(self.layout.groups)
            if kind.most_blocks(length, step_tokens) == blocks_for(length)
            for index in range(self.reusable_tokens // BLOCK_SIZE)
        ]

    def key(self, index: int, group: int = 0) -> bytes:
        """Names a group's block by its tokens and all those before it."""
        return self._hash(index) + group.to_bytes()

    def fork(self, token: int) -> "Sequence":
        """A continuation on the same blocks. The scheduler counts and copies them as needed."""
        return Sequence(
            *([*self.tokens, token], self.scope, range(0), self.computed, self.blocks[:]),
            *(self.layout, self.rotary_offset, self._hashes.copy()),
            state=self.state and self.state.fork(),
            prompt_length=self.prompt_length,
            _history=self._history[:],
        )

    def for_guesses(self) -> "Sequence":
        """A copy to append draft tokens to. It borrows the blocks, and must publish none."""
        tokens, blocks = self.tokens.copy(), self.blocks[:]
        history = self._history[:]
        return replace(self, tokens=tokens, blocks=blocks, _hashes=[], state=None, _history=history)

    def detached(self) -> "Sequence":
        """A copy of one that has not started, for another thread to ask for `longest_prefix`."""
        return replace(self, tokens=self.tokens.copy(), _hashes=self._hashes.copy())

    def longest_prefix(self, has: Callable[[bytes], bool]) -> tuple[int, list[bytes]]:
        """Where it could start from, given which blocks there are, and the keys of all it needs."""
        _, ends = self._cached_blocks(lambda key: 0 if has(key) else None)
        for end in ends:
            snapshot = self.state.keys(self._digest(end)) if self.state else []
            if all(map(has, snapshot)):
                return end, [
                    self.key(index, group)
                    for index in range(end // BLOCK_SIZE)
                    for group, kind in enumerate(self.layout.groups)
                    if index >= kind.first_block(end)
                ] + snapshot
        return 0, []

    def reuse_prefix(self, pool: BlockPool, owner: Owner) -> None:
        """Moves on to the end of the longest prefix for which the cache has all that is needed.

        It may be partly computed, since rows that prefill one prompt by turns pass one another.
        """
        found, ends = self._cached_blocks(pool.find)
        end = resumed = ends[0] if ends else self.computed
        if state := self.state:
            resumed = state.last_snapshot(pool, ends, self._digest)
            if not self.computed:
                prompt, turn_ends = self.tokens[: self.prompt_length], self.layout.turn_ends
                state.snapshots = snapshot_positions(
                    prompt, self.reusable_tokens, resumed, end, turn_ends
                )
        tail_end, tail = self._take_tail(pool, end) if owner is not None else (0, [])
        if tail:
            resumed = end
        elif not self._shares_ahead:
            end = resumed
        if end > self.computed:
            self._adopt(pool, found, end, max(resumed, self.computed), owner)
        if tail:
            groups = len(self.layout.groups) if tail_end % BLOCK_SIZE else 0
            self.blocks.extend(tail[:groups])
            self.advance(pool, tail_end)
            if state:
                state.take_over(pool, tail[groups:], tail_end, self.prompt_length)
        elif state and resumed:
            state.start_from(pool, resumed, self._digest, owner)

    def keep_tail(self, pool: BlockPool) -> None:
        """Leaves its part-filled blocks and its state for a sequence that goes on from here."""
        end, state = self.computed, self.state
        if end <= BLOCK_SIZE or self.whole or self._must_copy(pool):
            return
        if state and not state.is_own(pool):
            return
        tail = self.blocks[end // BLOCK_SIZE * len(self.layout.groups) :]
        blocks = [*tail, *(state.blocks if state else ())]
        for block, key in zip(blocks, self._tail_keys(end), strict=False):
            pool.publish(block, key)

    def blocks_to_extend(self, pool: BlockPool, end: int) -> int:
        state = self.state.size if self.state and not self.state.is_own(pool) else 0
        copies = len(self.layout.groups) if self._must_copy(pool) else 0
        return max(self._missing(end), 0) + copies + state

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
        if end // BLOCK_SIZE > self.computed // BLOCK_SIZE and not (self.streaming or self.whole):
            self._publish(pool, end, owner)
        if self.state:
            self.state.extend(pool, range(self.computed, end), self._digest, owner)
        return copies

    def room(self, pool: BlockPool, reserved: int = 0) -> int:
        """The length that `grow` could reach, and leave so many blocks."""
        return (
            (len(self.blocks) + pool.available - reserved) // len(self.layout.groups) * BLOCK_SIZE
        )

    def grow(self, pool: BlockPool, end: int) -> None:
        for _ in range(self._missing(end)):
            self.blocks.append(pool.take())

    def shrink(self, pool: BlockPool, end: int) -> None:
        kept = blocks_for(end) * len(self.layout.groups)
        pool.release(self.blocks[kept:])
        del self.blocks[kept:]

    def accept(self, pool: BlockPool, count: int, owner: Owner) -> None:
        """Counts as computed some tokens that were not known when their step was planned."""
        self._publish(pool, self.computed + count, owner)
        self.advance(pool, self.computed + count)

    def advance(self, pool: BlockPool, computed: int) -> None:
        """Also frees the blocks that have left their windows. The prefix cache may keep them."""
        self.computed, self.adopted = computed, False
        if self.state:
            self.state.advance(pool)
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
            self.rotary_offset, self._hashes = self.layout.rescale_after or 0, []

    def release(self, pool: BlockPool) -> None:
        """A snapshot and the keys before it are no use apart, so it is evicted just before them."""
        blocks = self.blocks
        if state := self.state:
            for position, snapshot in reversed(state.its_snapshots(pool, self._digest)):
                pool.share(snapshot)
                at = position // BLOCK_SIZE * len(self.layout.groups)
                blocks = blocks[:at] + ints(snapshot) + blocks[at:]
            state.release(pool)
        pool.release([block for block in blocks if block != NO_BLOCK])
        self.blocks, self.computed, self._found, self.streaming = ints(), 0, 0, False

    @property
    def _shares_ahead(self) -> bool:
        """Whether it can hold cached keys for tokens that it has yet to compute."""
        return not self.layout.windows

    def _missing(self, end: int) -> int:
        return blocks_for(end) * len(self.layout.groups) - len(self.blocks)

    def _must_copy(self, pool: BlockPool) -> bool:
        in_a_block = self.computed > self._found and self.computed % BLOCK_SIZE > 0
        return in_a_block and pool.references(self.blocks[-1]) > 1

    def _hash(self, index: int) -> bytes:
        if not self._hashes:
            self._hashes.append(block_key(self.scope, [self.rescaled]))
        while len(self._hashes) <= index + 1:
            start = (len(self._hashes) - 1) * BLOCK_SIZE
            self._hashes.append(
                block_key(self._hashes[-1], self.tokens[start : start + BLOCK_SIZE])
            )
        return self._hashes[index + 1]

    def _digest(self, end: int) -> bytes:
        """Names the tokens up to `end`, which is past the first block."""
        index, rest = divmod(end, BLOCK_SIZE)
        whole = self._hash(index - 1)
        return block_key(whole, self.tokens[end - rest : end]) if rest else whole

    def _tail_keys(self, end: int) -> list[bytes]:
        """Names the blocks that the tokens up to `end` fill only a part of, and then the state."""
        digest, groups = self._digest(end), len(self.layout.groups) if end % BLOCK_SIZE else 0
        keys = [digest + group.to_bytes() for group in range(groups)]
        return keys + self.state.keys(digest) if self.state else keys

    def _cached_blocks(self, find: Callable[[bytes], int | None]) -> tuple[list[int], list[int]]:
        """Those from `computed` on, and the positions that they let it move to, the last first."""
        kinds, found, ends = self.layout.groups, [], []
        gaps = [-1] * len(kinds)  # For each group, the last index at which it has no block.
        for index in range(self.computed // BLOCK_SIZE, self.reusable_tokens // BLOCK_SIZE):
            for group in range(len(kinds)):
                block = find(self.key(index, group))
                found.append(NO_BLOCK if block is None else block)
                gaps[group] = index if block is None else gaps[group]
            position = (index + 1) * BLOCK_SIZE
            lacking = [
                k for k, gap in zip(kinds, gaps, strict=True) if gap >= k.first_block(position)
            ]
            if not lacking:
                ends.append(position)
            elif Full() in lacking:
                break
        return found, ends[::-1]

    def _publish(self, pool: BlockPool, end: int, owner: Owner) -> None:
        start, groups = max(self.computed, self._found), len(self.layout.groups)
        for at in range(start // BLOCK_SIZE * groups, end // BLOCK_SIZE * groups):
            pool.publish(self.blocks[at], self.key(*divmod(at, groups)), owner)

    def _adopt(
        self, pool: BlockPool, found: list[int], end: int, computed: int, owner: Owner
    ) -> None:
        """Takes the blocks up to `end`, but none that the token at `computed` has left behind."""
        kinds = self.layout.groups
        first = self.computed // BLOCK_SIZE * len(kinds)
        blocks = (self.blocks[:first] + ints(found))[: end // BLOCK_SIZE * len(kinds)]
        old = self.held
        for group, kind in enumerate(kinds):
            for at in range(group, kind.first_block(computed) * len(kinds), len(kinds)):
                blocks[at] = NO_BLOCK
        self.blocks, self.computed, self._found, self.adopted = blocks, computed, end, True
        pool.share(self.held, owner)
        pool.release(old)

    def _take_tail(self, pool: BlockPool, start: int) -> tuple[int, list[int]]:
        """Where the longest tail that follows `start` ends, and its blocks."""
        most = min(self.reusable_tokens, start + BLOCK_SIZE - 1)
        for end in range(most, start, -1) if start and start % BLOCK_SIZE == 0 else ():
            is_there = pool.find(self._digest(end) + bytes(1)) is not None
            if is_there and (blocks := pool.take_found(self._tail_keys(end))):
                return end, blocks
        return 0, []
