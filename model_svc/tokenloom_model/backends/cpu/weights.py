"""A linear layer's weights in the layouts of panels.h. Exported models hold these arrays."""

import ctypes
from collections.abc import Callable, Sequence
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.backends.cpu.library import LinearStruct

LANES = 16  # kLanes
PANEL = 32  # kPanel
_DEPTH_UNIT = 32  # kDepthUnit
_GROUP = 128  # kGroup
_GATES = PANEL // 2
_CHECKED_AT_ONCE = 1 << 18

Zeros = Callable[..., Tensor]  # Takes a shape and a dtype, as torch.zeros does.
Layout = tuple[tuple[int, ...], torch.dtype]


class Form(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    BFLOAT16_ROUNDED = 3
    INT8 = 4
    FLOAT8 = 5
    CODED = 6


FORMS = {
    torch.float32: Form.FLOAT32,
    torch.float16: Form.FLOAT16,
    torch.bfloat16: Form.BFLOAT16,
    torch.float8_e4m3fn: Form.FLOAT8,
}


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class Layer:
    """A linear layer in any layout."""

    def __init__(self, inputs: int, outputs: int, gated: bool):
        self.inputs, self.outputs, self.gated = inputs, outputs, gated
        self.depth, self.rows = round_up(inputs, _DEPTH_UNIT), _padded_rows(outputs, gated)
        self.arrays: dict[str, Tensor] = {}
        self.address = 0  # Of what the kernels take.
        self.copy_address = 0  # The same for its int8 copy, if it has one.
        self.draft: Layer | None = None  # Its 4-bit copy.
        self.only_embeds = False


class Linear(Layer):
    """`arrays` has float "panels", their int8 copy, or both; and perhaps a "bias".

    Panels of 8-bit floats have "scales" and no copy.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        gated: bool,
        arrays: dict[str, Tensor],
        rounds_inputs: bool = False,
    ):
        """Raises ValueError if the arrays are not those of such a layer."""
        super().__init__(inputs, outputs, gated)
        self._rounds_inputs = rounds_inputs
        self._struct, self._copy = LinearStruct(), LinearStruct()
        self.extend(arrays)

    @property
    def holds_floats(self) -> bool:
        """Of 16 bits or more."""
        return "panels" in self.arrays and self.arrays["panels"].itemsize > 1

    def extend(self, arrays: dict[str, Tensor]) -> None:
        arrays = self.arrays | arrays
        self._check(arrays)
        self.arrays = arrays
        at = {name: each.data_ptr() for name, each in arrays.items()}
        common = at.get("bias"), self.inputs, self.outputs, self.gated
        self.copy_address = self.address = 0
        if "int8" in at:
            parts = at["scales"], at["centre"], at["spread"], at["lengths"]
            self._copy.__init__(at["int8"], *common, Form.INT8, *parts)  # type: ignore[misc]
            self.copy_address = self.address = ctypes.addressof(self._copy)
        if "panels" in at:
            form = FORMS[arrays["panels"].dtype]
            if self._rounds_inputs and form == Form.BFLOAT16:
                form = Form.BFLOAT16_ROUNDED
            scales = at["scales"] if form == Form.FLOAT8 else None
            self._struct.__init__(at["panels"], *common, form, scales)  # type: ignore[misc]
            self.address = ctypes.addressof(self._struct)

    def dense(self) -> tuple[Tensor, Tensor | None]:
        """The float32 weight and bias that `prepare_linear` would take."""
        arrays = self.arrays
        weight = _by_output(arrays["panels" if "panels" in arrays else "int8"]).flatten(2).float()
        if "panels" not in arrays:
            scales = arrays["scales"].transpose(1, 2).repeat_interleave(_GROUP, 2)
            weight = arrays["centre"] + arrays["spread"] * (scales[..., : weight.shape[2]] * weight)
        bias = self._unpadded(arrays["bias"]).flatten() if "bias" in arrays else None
        return self._unpadded(weight.flatten(0, 1)[:, : self.inputs]), bias

    def _unpadded(self, rows: Tensor) -> Tensor:
        if not self.gated:
            return rows[: self.outputs]
        halves = rows.reshape(self.rows // PANEL, 2, _GATES, -1).transpose(0, 1).flatten(1, 2)
        return halves[:, : self.outputs].flatten(0, 1)

    def _check(self, arrays: dict[str, Tensor]) -> None:
        expected = _int8_layouts(self) if "int8" in arrays else {}
        if "panels" in arrays or not expected:
            dtype = arrays["panels"].dtype if "panels" in arrays else torch.float32
            dtype = dtype if dtype in FORMS else torch.float32
            expected["panels"] = _panels_shape(self.rows, self.inputs, dtype), dtype
            if FORMS[dtype] == Form.FLOAT8:
                expected["scales"] = _int8_layouts(self)["scales"]
        check_layouts(self, arrays, expected)


def check_layouts(layer: Layer, arrays: dict[str, Tensor], expected: dict[str, Layout]) -> None:
    """Raises ValueError unless the arrays are those expected, and perhaps a bias."""
    if "bias" in arrays:
        expected = expected | {"bias": ((layer.rows,), torch.float32)}
    for name in sorted(expected.keys() | arrays.keys()):
        found = (tuple(arrays[name].shape), arrays[name].dtype) if name in arrays else None
        if found != expected.get(name) or not arrays[name].is_contiguous():
            raise ValueError(f"{name} is {found or 'missing'}, not {expected.get(name)}")


def smallest_type(parts: Sequence[Tensor]) -> torch.dtype:
    """The 16-bit type that holds every value exactly, if there is one."""
    rows = max(1, _CHECKED_AT_ONCE // parts[0].shape[1])
    pieces = [piece for part in parts for piece in torch.split(part, rows)]

    def fits(piece: Tensor, dtype: torch.dtype) -> bool:
        # An infinity leaves a NaN. The kernels read float16 as if it had neither.
        return piece.dtype == dtype == torch.bfloat16 or not (piece.to(dtype) - piece).any()

    for dtype in (torch.bfloat16, torch.float16):
        if all(fits(piece, dtype) for piece in pieces):
            return dtype
    return torch.float32


def empty_panels(
    inputs: int, outputs: int, gated: bool, bias: Tensor | None, dtype: torch.dtype, zeros: Zeros
) -> dict[str, Tensor]:
    """A layer's arrays, with panels for the kernels to fill."""
    panels = zeros(*_panels_shape(_padded_rows(outputs, gated), inputs, dtype), dtype=dtype)
    return {"panels": panels} | bias_array(bias, gated)


def bias_array(bias: Tensor | None, gated: bool) -> dict[str, Tensor]:
    return {} if bias is None else {"bias": by_panel(bias, gated)}


def row_addresses(parts: Sequence[Tensor], gated: bool) -> Tensor:
    """Where each column of each panel is stored, or 0 for padding."""
    rows = [part.data_ptr() + torch.arange(len(part)) * part[0].nbytes for part in parts]
    return by_panel(torch.cat(rows), gated)


def int8_arrays(layer: Linear, zeros: Zeros) -> dict[str, Tensor]:
    """For the kernels to fill."""
    layouts = _int8_layouts(layer).items()
    return {name: zeros(*shape, dtype=dtype) for name, (shape, dtype) in layouts}


def _int8_layouts(layer: Linear) -> dict[str, Layout]:
    panels, depth = layer.rows // PANEL, layer.depth
    return {
        "int8": (_panels_shape(layer.rows, layer.inputs, torch.int8), torch.int8),
        "scales": ((panels, -(-depth // _GROUP), PANEL), torch.float32),
        "centre": ((depth,), torch.float32),
        "spread": ((depth,), torch.float32),
        "lengths": ((panels, 2), torch.float32),
    }


def _panels_shape(rows: int, inputs: int, dtype: torch.dtype) -> tuple[int, ...]:
    depth = round_up(inputs, _DEPTH_UNIT)
    if dtype in (torch.bfloat16, torch.int8):
        return rows // PANEL, depth // 2, PANEL, 2
    return rows // PANEL, depth, PANEL


def _by_output(panels: Tensor) -> Tensor:
    """A view as [panels, PANEL, the inputs in one or two dimensions]."""
    return panels.transpose(1, 2)


def _padded_rows(outputs: int, gated: bool) -> int:
    return 2 * round_up(outputs, _GATES) if gated else round_up(outputs, PANEL)


def by_panel(values: Tensor, gated: bool) -> Tensor:
    """Pads the last dimension, of outputs. A gated panel has 16 gates and then their 16 values."""
    outputs = values.shape[-1]
    if not gated:
        return functional.pad(values, (0, -outputs % PANEL)).contiguous()
    halves = functional.pad(torch.unflatten(values, -1, (2, -1)), (0, -(outputs // 2) % _GATES))
    return torch.unflatten(halves, -1, (-1, _GATES)).transpose(-3, -2).flatten(-3)
