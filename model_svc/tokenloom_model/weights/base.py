"""Where layers get their tensors: the interface that each stored format implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from tokenloom_model.backends.ops import Ops

if TYPE_CHECKING:
    from tokenloom_model.weights.adapters import Adapters

OnRead = Callable[[int, int], None]  # Is told how much has been read, and how much there is.
# What the names of a multi-token predictor's tensors begin with. They change no answer, so they are
# no part of a model's identity, and may stay unread.
PREDICTOR = "mtp"


class Stored(Enum):
    """How a checkpoint lays a linear layer's matrix out."""

    ROWS = auto()  # [outputs, inputs]
    COLUMNS = auto()  # [inputs, outputs]
    THREE_TAPS = auto()  # [outputs, inputs / 3, 3]: a convolution, over frames laid end to end


class Projection(NamedTuple):
    name: str  # Of its tensors, without `.weight` and `.bias`.
    outputs: int
    bias: bool


@dataclass(frozen=True)
class LinearSpec:
    """One or more of a checkpoint's projections, stacked into one layer."""

    name: str
    inputs: int
    parts: tuple[Projection, ...]
    gated: bool = False
    stored: Stored = Stored.ROWS
    precise: bool = False

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts) // (2 if self.gated else 1)


class Weights(ABC):
    """Exports are keyed by the names asked for here, so a name can never change."""

    values: int  # How many the checkpoint has.
    stored_bytes: int | None = None  # Set: a back end may hold them in the type they are stored in.
    mapped_bytes = 0  # The system counts a mapped file as free memory, but a worker needs it.
    unpacked_bytes = 0  # Of the floats that reading makes, where it can give no view of a file.
    quantised = False  # Whether the files hold matrices in fewer bits than a float's.
    tiles_value_heads = False  # As `DeltaSpec.tiled`.

    @property
    @abstractmethod
    def unread(self) -> MutableMapping[str, Any]:
        """By name, what no layer has asked for yet."""

    def pass_over(self, *starts: str) -> None:
        """Lets the tensors whose names begin so stay unread."""
        for name in [name for name in self.unread if name.startswith(starts)]:
            del self.unread[name]

    @property
    def has_predictor(self) -> bool:
        return any(name.startswith(f"{PREDICTOR}.") for name in self.unread)

    @property
    def left_over(self) -> list[str]:
        return sorted(name for name in self.unread if not name.startswith(f"{PREDICTOR}."))

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Tensor:
        """A float32 tensor on the device, never to be written."""

    def norm(self, name: str, width: int, offset: float) -> Tensor:
        """A norm's weight. A checkpoint holds it less `offset`."""
        weight = self.tensor(name, width)
        return weight + offset if offset else weight

    def decay_rates(self, name: str, heads: int) -> Tensor:
        """A checkpoint holds the logarithms of their sizes. Rounded once, so all machines agree."""
        return -self.tensor(name, heads).double().exp().float()

    def rotary_settings(self) -> dict[str, Any]:
        """Those that the format keeps as tensors, named as in a config's `rope_scaling`."""
        return {}

    @abstractmethod
    def linear(self, spec: LinearSpec) -> Any:
        """The back end's layer."""

    @abstractmethod
    def embedding_and_head(
        self, name: str, shape: tuple[int, int], tied: bool, head_name: str
    ) -> tuple[Any, Any]:
        """Two layers of [vocabulary, width], which are one object if their values are the same."""

    @abstractmethod
    def finish(self) -> str:
        """Refuses tensors left over, and returns a hash of the checkpoint's values."""


@dataclass(frozen=True)
class Scope:
    """A place among a model's names, as in `at / "layers" / 0`, and the back end to load for."""

    weights: Weights
    ops: Ops[Any, Any]
    name: str = ""
    adapters: "Adapters | None" = None

    @property
    def unadapted(self) -> "Scope":
        """For layers that run in another way than as a `Linear`."""
        return replace(self, adapters=None)

    def __truediv__(self, child: str | int) -> "Scope":
        return replace(self, name=f"{self.name}.{child}" if self.name else str(child))

    def has(self, layer: str) -> bool:
        name = (self / layer).name
        return name in self.weights.unread or f"{name}.weight" in self.weights.unread

    def tensor(self, child: str, *shape: int) -> Tensor:
        return self.weights.tensor((self / child).name, *shape)
