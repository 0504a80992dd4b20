"""How much other work a step may hold while callers are watching other rows' tokens come."""

from bisect import bisect_right
from collections.abc import Iterable

from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.scheduling.costs import Load, StepCost
from tokenloom_model.scheduling.rows import Row
from tokenloom_model.scheduling.tiers import Tier

SLOWDOWN = 3  # Against a step that only decodes.
LEAST_PROMPT_TOKENS = BLOCK_SIZE


def prompt_limit(cost: StepCost, interactive: Tier, bulk: Tier, most: int) -> int:
    """Only interactive rows are shielded, and less so when more rows wait to start than stream:
    in a burst, short steps would delay many callers for the sake of a few. Nor does a stream
    that is being recomputed yield to them, since its caller is watching too.
    """
    streaming = [row for row in interactive.running if row.sequences[0].decoding]
    starting = len(interactive) - len(streaming)
    if not streaming or not (starting or bulk) or any(map(_resuming, interactive)):
        return most
    running = [s for tier in (interactive, bulk) for row in tier.running for s in row.sequences]
    lengths = [s.computed for s in running if s.decoding]
    depth = max((s.computed for s in running if not s.decoding), default=0)
    decoding = Load(read=len(lengths), keys=sum(lengths))
    allowed = cost.seconds(decoding) * SLOWDOWN * max(1, starting / len(streaming))

    def seconds(tokens: int) -> float:
        return cost.seconds(decoding.plus(depth + tokens, unread=tokens))

    return max(LEAST_PROMPT_TOKENS, bisect_right(range(1, most + 1), allowed, key=seconds))


def encoder_limit(decoding: Iterable[Row], running: Iterable[Row], most: int) -> int:
    """Long steps decode more rows at once, and short ones serve a request that only decodes. So
    beside such a request, each that waits for the encoder adds a third of a step.
    """
    waiting = {row.request for row in running if not row.ready}
    if all(row.request in waiting for row in decoding):
        return most
    return -(-most * len(waiting) // SLOWDOWN)


def _resuming(row: Row) -> bool:
    return len(row.sequences[0].tokens) > len(row.prompt.tokens) and not row.decoding
