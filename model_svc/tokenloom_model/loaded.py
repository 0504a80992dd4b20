"""A model of any kind on its device, as the engine sees it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.resources import available_memory
from tokenloom_model.backends.ops import Ops, StepLimits
from tokenloom_model.cache.layout import ONE_GROUP, CacheLayout
from tokenloom_model.scheduling.costs import DENSE, Sparsity
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.settings import ROUNDED_PRECISIONS, STORED
from tokenloom_model.weights.base import Weights

NewRunner = Callable[[int, StepLimits], Runner]  # Takes the number of cache blocks.
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "int4": 5, STORED: 32}


@dataclass(frozen=True)
class LoadedModel:
    ops: Ops[Any, Any]
    new_runner: NewRunner
    identity: str  # Differs whenever the weights or the options do.
    weight_bytes: int
    block_bytes: int
    backend: str  # As ListModels reports it.
    family: str  # Workers of one family compute alike.
    exact: bool
    layout: CacheLayout = ONE_GROUP
    mapped_bytes: int = 0  # As in `Weights`.
    round_drafts: Callable[[], Iterator[None]] = lambda: iter(())  # See `Ops.round_layers`.
    gains_by_a_copy: bool = False  # As in `Model`.
    sparsity: Sparsity = DENSE
    whole_texts: bool = False  # As `Sequence.whole`, for every row.
    adapters: tuple[str, ...] = ()  # For each, what differs whenever its answers do.

    @property
    def span_bytes(self) -> int:
        """The cache that a block's length of tokens takes over all layers."""
        return self.block_bytes * len(self.layout.groups)

    @property
    def state_spans(self) -> int:
        """How many times as much a recurrent state takes."""
        return -(-self.layout.state_blocks // len(self.layout.groups))


def bytes_to_load(weights: Weights, ops: Ops[Any, Any]) -> int:
    if weights.stored_bytes and weights.quantised and not ops.widens:
        return weights.stored_bytes
    needed = weights.values * _BITS[ops.precision] // 8
    if weights.stored_bytes and ops.keeps_16_bits and not weights.quantised:
        needed = min(needed, weights.stored_bytes)
    # No layer is rounded to int4 until all have been read.
    on_the_cpu = ops.precision == "int4" and ops.device.type == "cpu"
    return needed + (weights.unpacked_bytes if on_the_cpu else 0)


def refuse_if_the_host_lacks_room(weights: Weights, ops: Ops[Any, Any]) -> None:
    """Floats wait in the host's memory until a GPU rounds them."""
    waits = ops.precision in ROUNDED_PRECISIONS and ops.device.type != "cpu"
    if waits and weights.unpacked_bytes > (available := available_memory()):
        raise FatalError(
            f"rounding these weights to {ops.precision} takes {weights.unpacked_bytes >> 20} MiB "
            f"of the host's memory and only {available >> 20} MiB is available"
        )


def refuse_if_too_large(needed: int, ops: Ops[Any, Any]) -> None:
    if needed > (available := ops.available_memory()):
        raise FatalError(
            f"the weights take {needed >> 20} MiB in {ops.precision} "
            f"and only {available >> 20} MiB of memory is available"
        )
