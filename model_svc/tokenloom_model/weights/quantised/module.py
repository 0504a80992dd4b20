"""The stored tensors of one quantised projection or embedding, each checked as it is taken."""

import math

import torch
import xxhash
from torch import Tensor

from tokenloom.runtime.errors import FatalError
from tokenloom_model.weights.checkpoint import FLOATS
from tokenloom_model.weights.safetensors_files import StoredTensor

Shape = tuple[int, ...]
_PACKED = ("qweight", "weight_packed")
_NEED_CODES = ("qzeros", "weight_scale", "weight_scale_inv")
FLOAT_SCALES = ("F32", "F16", "BF16", "F8_E4M3")
EXPONENTS = ("U8", "F8_E8M0")  # A scale of 2 ** (byte - 127).
_LARGEST_SCALE = 2.0**118  # Its product with any code, at most 448, is a finite float32.


def layouts(rows: int, columns: int) -> list[Shape]:
    """A single column may be stored as a vector, and a single value as a scalar."""
    shapes: list[Shape] = [(rows, columns), (rows,), ()]
    return shapes[: 1 if columns > 1 else 2 if rows > 1 else 3]


class Module:
    def __init__(self, name: str, tensors: dict[str, StoredTensor]):
        """`name` is without the checkpoint's prefix, and `tensors` are by their names' ends."""
        self.name = name
        self.unread = tensors
        self.codes = next(tensors[part] for part in (*_PACKED, "weight") if part in tensors)
        self.key = self.codes.key.rpartition(".")[0]
        self.digest = xxhash.xxh3_128()  # Of all that has been taken.

    @staticmethod
    def is_quantised(tensors: dict[str, StoredTensor]) -> bool:
        """The tensors tell. The configs' lists of skipped modules are matched in many ways."""
        weight = tensors.get("weight")
        narrow = weight is not None and weight.dtype not in FLOATS
        if narrow or any(part in tensors for part in _PACKED):
            return True
        for part in _NEED_CODES:
            if part in tensors:
                found = f"are {weight.dtype}" if weight else "are missing"
                raise FatalError(
                    f"tensor {tensors[part].key} is for quantised weights, but its module's {found}"
                )
        return False

    @property
    def spellings(self) -> tuple[str, ...]:
        """What a config may call it: transformers renames the text model of one that sees."""
        if "language_model." not in self.key:
            return (self.key,)
        renamed = (f"model.language_model.{self.name}", f"language_model.model.{self.name}")
        return (self.key, self.name) if self.name == "lm_head" else renamed

    def values(self, bits: int) -> int:
        """How many weights it has, to within the padding of its rows."""
        packed_bits = {"I32": 32, "U8": 8}.get(self.codes.dtype, bits)
        return math.prod(self.codes.shape) * packed_bits // bits

    def __contains__(self, part: str) -> bool:
        return part in self.unread

    def fault(self, part: str, what: str) -> FatalError:
        return FatalError(f"tensor {self.key}.{part} {what}")

    def take(self, part: str, dtypes: tuple[str, ...], *shapes: Shape) -> Tensor:
        """It has one of `shapes`, and is given the first. It may be a view of the file."""
        if (stored := self.unread.pop(part, None)) is None:
            raise FatalError(f"the checkpoint has no tensor {self.key}.{part}")
        if stored.dtype not in dtypes:
            raise self.fault(part, f"is {stored.dtype}, but must be {' or '.join(dtypes)}")
        tensor = stored.load(*shapes).reshape(shapes[0])
        self.digest.update(f"{part} {stored.dtype} {shapes[0]}".encode())
        self.digest.update(tensor.view(torch.uint8).numpy().data)
        return tensor

    def scales(
        self, part: str, shape: tuple[int, int], dtypes: tuple[str, ...] = FLOAT_SCALES
    ) -> Tensor:
        """As float32. They may be 0 or negative, as AutoRound's are."""
        exponents = part in self and self.unread[part].dtype in EXPONENTS
        scales = self.take(part, dtypes, *layouts(*shape))
        if exponents:
            scales = torch.exp2(scales.view(torch.uint8).double() - 127)
        self.check_scales(part, scales := scales.float())
        return scales

    def check_scales(self, part: str, scales: Tensor) -> None:
        if not (largest := scales.abs().max().item()) <= _LARGEST_SCALE:
            raise self.fault(part, f"has a scale of {largest:g}, so weights would not be finite")

    def float8(self, outputs: int, inputs: int) -> Tensor:
        values = self.take("weight", ("F8_E4M3",), (outputs, inputs))
        # The two NaNs are the largest byte with a sign and the largest without.
        data = values.view(torch.uint8).numpy()
        if data.max() == 0xFF or data.view("i1").max() == 0x7F:
            raise self.fault("weight", "has a value that is NaN")
        return values

    def order(self, part: str, group_of: Tensor, group: int) -> Tensor | None:
        """From each input's group, the inputs sorted by group. None: they are in order already."""
        in_order = torch.arange(len(group_of)) // group
        groups, order = group_of.long().sort(stable=True)
        if not torch.equal(groups, in_order):
            raise self.fault(part, f"does not put the inputs in groups of {group}, numbered from 0")
        return None if torch.equal(group_of.long(), in_order) else order.int()
