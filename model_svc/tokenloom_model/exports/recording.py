"""Notes what a model's constructor is given, which is all that an export must hold."""

from typing import Any

from torch import Tensor

from tokenloom_model.backends.cpu.weights import Linear
from tokenloom_model.weights.base import LinearSpec, Weights
from tokenloom_model.weights.export import PART, layer_size


class RecordedWeights(Weights):
    def __init__(self, source: Weights):
        self.values = source.values
        self._source = source
        self._given: dict[str, Tensor | Linear] = {}

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._given[name] = self._source.tensor(name, *shape)
        return tensor

    def linear(self, spec: LinearSpec) -> Any:
        layer = self._given[spec.name] = self._source.linear(spec)
        return layer

    def embedding_and_head(
        self, name: str, shape: tuple[int, int], tied: bool, head_name: str
    ) -> tuple[Any, Any]:
        embedding, head = self._source.embedding_and_head(name, shape, tied, head_name)
        self._given[name] = embedding
        if head is not embedding:
            self._given[head_name] = head
        return embedding, head

    def finish(self) -> str:
        return self._source.finish()

    def layer_sizes(self) -> dict[str, str]:
        return {
            name: layer_size(given.inputs, given.outputs, given.gated)
            for name, given in self._given.items()
            if isinstance(given, Linear)
        }

    def arrays(self) -> dict[str, Tensor]:
        """With the int8 copies that the layers have been given since."""
        arrays: dict[str, Tensor] = {}
        for name, given in self._given.items():
            if isinstance(given, Linear):
                arrays |= {
                    f"{name}{PART}{part}": given.arrays[part] for part in sorted(given.arrays)
                }
            else:
                arrays[name] = given
        return arrays
