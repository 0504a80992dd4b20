"""Gives sequences and clips their blocks: found in the cache, shared, copied on write, or new."""

from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool, Owner, blocks_for
from tokenloom_model.scheduling.clips import Clip
from tokenloom_model.scheduling.plan import Plan
from tokenloom_model.scheduling.rows import Row
from tokenloom_model.scheduling.sequence import Sequence


def blocks_to_start(pool: BlockPool, row: Row) -> int:
    """How many available blocks all the row's known tokens, and its clip, would take."""
    shareable = {s.key(block) for s in row.sequences for block in range(s.reusable_blocks)}
    own = sum(blocks_for(len(s.tokens)) - s.reusable_blocks for s in row.sequences)
    if row.clip and _is_cached(pool, row.clip):
        shareable.update(row.clip.keys)
    elif row.clip:
        own += len(row.clip.keys)
    return own + sum(not pool.references(pool.find(key)) for key in shareable)


def reuse_prefix(pool: BlockPool, sequence: Sequence, owner: Owner) -> None:
    """Moves a sequence on to the end of the longest prefix that the cache holds.

    It may be partly computed, since rows that read the same prompt by turns pass one another.
    """
    first, found = sequence.computed // BLOCK_SIZE, []
    for index in range(first, sequence.reusable_blocks):
        if (block := pool.find(sequence.key(index))) is None:
            break
        found.append(block)
    if found:
        pool.share(found, owner)
        pool.release(sequence.blocks[first:])
        sequence.blocks[first:] = found
        sequence.computed = len(sequence.blocks) * BLOCK_SIZE
    if owner is not None and sequence.computed and sequence.computed % BLOCK_SIZE == 0:
        _take_tail(pool, sequence)


def keep_tail(pool: BlockPool, sequence: Sequence) -> None:
    """Leaves a finished sequence's part-filled block for the conversation's next turn."""
    end = sequence.computed
    if end > BLOCK_SIZE and end % BLOCK_SIZE and not _must_copy(pool, sequence):
        pool.publish(sequence.blocks[end // BLOCK_SIZE], sequence.tail_key(end))


def _take_tail(pool: BlockPool, sequence: Sequence) -> None:
    most = min(sequence.reusable_tokens, sequence.computed + BLOCK_SIZE - 1)
    for end in range(most, sequence.computed, -1):
        if (block := pool.take_found(sequence.tail_key(end))) is not None:
            sequence.blocks.append(block)
            sequence.computed = end
            return


def blocks_to_extend(pool: BlockPool, sequence: Sequence, end: int) -> int:
    return blocks_for(end) - len(sequence.blocks) + _must_copy(pool, sequence)


def extend(pool: BlockPool, sequence: Sequence, end: int, plan: Plan, owner: Owner) -> None:
    """Readies the blocks for the tokens up to `end`, which the plan must then compute."""
    if _must_copy(pool, sequence):
        shared, sequence.blocks[-1] = sequence.blocks[-1], pool.take()
        pool.release([shared])
        plan.copies.append((shared, sequence.blocks[-1]))
    while len(sequence.blocks) < blocks_for(end):
        sequence.blocks.append(pool.take())
    # Published before they are computed, so that rows which start in one step share a prompt.
    _publish(pool, sequence, end, owner)


def accept(pool: BlockPool, sequence: Sequence, drafted: int, owner: Owner) -> None:
    """Counts draft tokens as computed, now that they are the sequence's own."""
    _publish(pool, sequence, sequence.computed + drafted, owner)
    sequence.computed += drafted


def free(pool: BlockPool, sequences: list[Sequence]) -> None:
    for sequence in sequences:
        pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0


def place_clip(pool: BlockPool, clip: Clip, owner: Owner) -> None:
    """Gives it the cached encoding of the same audio, or else blocks for the encoder to fill."""
    clip.owner = owner
    if _is_cached(pool, clip):
        clip.blocks = [block for key in clip.keys if (block := pool.find(key)) is not None]
        clip.encoded = clip.positions
        pool.share(clip.blocks, owner)
    else:
        clip.blocks = [pool.take() for _ in clip.keys]


def publish_clip(pool: BlockPool, clip: Clip) -> None:
    for block, key in zip(clip.blocks, clip.keys, strict=True):
        pool.publish(block, key, clip.owner)


def free_clip(pool: BlockPool, clip: Clip) -> None:
    pool.release(clip.blocks)
    clip.blocks, clip.encoded = [], 0


def _publish(pool: BlockPool, sequence: Sequence, end: int, owner: Owner) -> None:
    for index in range(sequence.computed // BLOCK_SIZE, end // BLOCK_SIZE):
        pool.publish(sequence.blocks[index], sequence.key(index), owner)


def _is_cached(pool: BlockPool, clip: Clip) -> bool:
    """Each position depends on all the others, so a part of an encoding saves nothing."""
    return all(pool.find(key) is not None for key in clip.keys)


def _must_copy(pool: BlockPool, sequence: Sequence) -> bool:
    return sequence.computed % BLOCK_SIZE > 0 and pool.references(sequence.blocks[-1]) > 1
