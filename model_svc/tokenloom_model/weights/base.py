"""Where a model's constructor gets its tensors and layers: from a checkpoint, or from an export."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor


class Take(Protocol):
    def __call__(self, name: str, *shape: int) -> Tensor:
        """One of a checkpoint's tensors, in float32."""


# Makes a layer's [outputs, inputs] weight and its bias from a checkpoint's tensors.
Join = Callable[[Take], tuple[Tensor, Tensor | None]]


class Weights(ABC):
    """Exports are keyed by the names asked for here, so a name can never change."""

    values: int  # How many the checkpoint has.

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Tensor:
        """A float32 tensor on the device, never to be written."""

    @abstractmethod
    def linear(self, name: str, inputs: int, outputs: int, join: Join, gated: bool = False) -> Any:
        """The back end's layer. If it is gated, `join` gives twice `outputs` rows."""

    @abstractmethod
    def embedding_and_head(
        self, name: str, shape: tuple[int, int], tied: bool, head_name: str = "lm_head"
    ) -> tuple[Any, Any]:
        """Two layers of [vocabulary, width], which are one object if their values are the same."""

    @abstractmethod
    def finish(self) -> str:
        """Refuses tensors left over, and returns a hash of the checkpoint's values."""
