"""How many blocks the cache gets, counted for one group of layers."""

from tokenloom.runtime.errors import FatalError
from tokenloom_model.cache.pool import blocks_for
from tokenloom_model.settings import WorkerSettings

_STATES_A_ROW = 4  # Its own, and snapshots.


def cache_blocks(
    settings: WorkerSettings, block_bytes: int, context: int, available: int, state: int = 0
) -> int:
    """`state` is the blocks of a recurrent state. A sequence needs two of those to start."""
    if settings.kv_cache_tokens:
        blocks = blocks_for(settings.kv_cache_tokens) + 2 * state
        if blocks * block_bytes > available:
            raise FatalError(
                f"--kv-cache-tokens {settings.kv_cache_tokens} takes {blocks * block_bytes >> 20} "
                f"MiB and only {available >> 20} MiB of memory is available"
            )
        return blocks
    sizes = settings.sizes()
    blocks = int(available * sizes.memory_fraction) // block_bytes
    if blocks <= 2 * state:
        raise FatalError(f"no memory is left for the KV cache: {available >> 20} MiB is available")
    return min(blocks, sizes.max_sequences * (blocks_for(context) + _STATES_A_ROW * state))


def unused_blocks(
    settings: WorkerSettings, block_bytes: int, weight_bytes: int, state: int = 0
) -> int:
    """How many blocks the prefix cache may keep for bulk work while no request uses them.

    Unless a size was asked for, it is in proportion to the model, so that a job on a small model
    does not creep up to half of a large machine's memory.
    """
    if not settings.prefix_cache:
        return 0
    tokens = settings.prefix_cache_tokens or settings.kv_cache_tokens
    usual = max(weight_bytes * 3 // 4, 64 << 20) // block_bytes
    return (blocks_for(tokens) if tokens else usual) + 2 * state
