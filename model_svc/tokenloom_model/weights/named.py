"""Makes layers from a format that holds one named tensor for each projection, bias and norm."""

from abc import abstractmethod
from typing import Any, Generic, TypeVar

import torch
import xxhash
from torch import Tensor

from tokenloom_model.backends.ops import Ops
from tokenloom_model.backends.quantised import Matrix
from tokenloom_model.weights.base import LinearSpec, OnRead, Projection, Stored, Weights

Place = TypeVar("Place")  # Where a format keeps a tensor.


class NamedWeights(Weights, Generic[Place]):
    """Reading a tensor moves its name from `_unread` to `_digests`."""

    def __init__(self, ops: Ops[Any, Any], on_read: OnRead):
        self._ops = ops
        self._on_read = on_read
        self._unread: dict[str, Place] = {}
        self._digests: dict[str, str] = {}
        self._values_read = 0

    @property
    def unread(self) -> dict[str, Place]:
        return self._unread

    @abstractmethod
    def _take(self, name: str, *shape: int) -> Tensor:
        """A tensor of floats, in the type that it is stored in. It may be a view of the file."""

    def _matrix(self, spec: LinearSpec, part: Projection) -> Matrix:
        """[outputs, inputs]. Its digest goes under the name of its `.weight`."""
        name = f"{part.name}.weight"
        if spec.stored is Stored.COLUMNS:
            return self._take(name, spec.inputs, part.outputs).T
        if spec.stored is Stored.THREE_TAPS:
            return self._take(name, part.outputs, spec.inputs // 3, 3).transpose(1, 2).flatten(1)
        return self._take(name, part.outputs, spec.inputs)

    def _note_read(self, name: str, digest: str, values: int) -> None:
        self._digests[name] = digest
        self._values_read += values
        self._on_read(self._values_read, self.values)

    def _identity(self) -> str:
        """It does not depend on how the tensors are shared among files."""
        return xxhash.xxh3_128_hexdigest(repr(sorted(self._digests.items())).encode())

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._take(name, *shape).to(self._ops.device, torch.float32, copy=True)

    def linear(self, spec: LinearSpec) -> Any:
        matrices = [self._matrix(spec, part) for part in spec.parts]
        biased = any(part.bias for part in spec.parts)
        bias = torch.cat([self._bias(part) for part in spec.parts]) if biased else None
        return self._ops.prepare_linear(matrices, bias, spec.gated, spec.precise)

    def _bias(self, part: Projection) -> Tensor:
        if part.bias:
            return self.tensor(f"{part.name}.bias", part.outputs)
        return torch.zeros(part.outputs, device=self._ops.device)

    def embedding_and_head(
        self, name: str, shape: tuple[int, int], tied: bool, head_name: str
    ) -> tuple[Any, Any]:
        """As in transformers, a tied head that is stored with values of its own keeps them."""

        def table(name: str) -> Matrix:
            part = Projection(name, shape[0], bias=False)
            return self._matrix(LinearSpec(name, shape[1], (part,)), part)

        key, head_key = f"{name}.weight", f"{head_name}.weight"
        if tied and key not in self._unread and head_key in self._unread:
            self._unread[key] = self._unread.pop(head_key)
        embedding = self._ops.prepare_linear([table(name)])
        if tied and head_key not in self._unread:
            return embedding, embedding
        head = table(head_name)
        if self._digests[head_key] == self._digests[key]:
            del self._digests[head_key]
            return embedding, embedding
        return embedding, self._ops.prepare_linear([head])
