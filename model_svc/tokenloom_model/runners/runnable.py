"""A loaded model of any kind, as start-up sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenloom_model.scheduling.plan import Runner


@dataclass(frozen=True)
class Runnable:
    new_runner: Callable[[int], Runner]  # Takes the number of cache blocks.
    identity: str  # Differs whenever the weights or the options do.
    weight_bytes: int
    block_bytes: int
    backend: str  # As ListModels reports it.
    family: str  # Workers of one family compute alike.
    exact: bool
