"""How every kernel is declared and started."""

import re
from typing import Any

import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from tokenloom.runtime.errors import FatalError

# With TRITON_INTERPRET=1, kernels run in NumPy on CPU tensors.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
INFINITY = tl.constexpr(float("inf"))


class TooLargeError(FatalError):
    """A kernel needs more of the GPU than one program may have."""


def _mend_interpreter() -> None:
    """Triton 3.6's takes a loop's bound with int() of an array, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


if INTERPRETED and triton.__version__.startswith("3.6."):
    _mend_interpreter()


def kernel(*varying: str) -> Any:
    """`varying` names every integer that is not a constant, and every array of indices.

    Triton would otherwise compile again whenever one became 1, or a multiple of 16, or moved to an
    address that is not.
    """
    return triton.jit(do_not_specialize=varying)


def launch(
    function: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 1
) -> None:
    """No multiply and add are fused unasked, since two compilations might fuse different ones.

    A card with less shared memory gets fewer `stages`, which changes no result.
    """
    if not all(grid):
        return
    try:
        function[grid](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=False)
    except OutOfResources as error:
        if stages == 1:
            need = f"{error.required} of {error.name}, and this GPU has {error.limit}"
            raise TooLargeError(f"the kernel {function.__name__} needs {need}") from error
        launch(function, grid, *arguments, warps=warps, stages=stages - 1)
    except Exception as error:
        if INTERPRETED or (isinstance(error, RuntimeError) and "CUDA" in str(error)):
            raise  # errors.py tells of the device's own failures.
        raise FatalError(
            f"Triton {triton.__version__} could not build the kernel {function.__name__}: "
            f"{_cause(error)}"
        ) from error


def _cause(error: BaseException) -> str:
    """In one line. Triton's messages are pages of source or assembly around their cause."""
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, OSError) and error.filename:
        return f"{error}; TRITON_CACHE_DIR must name a folder that can be written"
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    named = (line for line in lines if re.search(r"\b(error|fatal) *:", line))
    return next(named, lines[0] if lines else type(error).__name__).strip()[:300]


def span(count: int) -> int:
    """The length of the range that covers `count` elements. Triton's are powers of two."""
    return 1 << (count - 1).bit_length()


def tiles(count: int, size: int) -> int:
    return -(-count // size)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, summed in float32 and never through TF32."""
    if INTERPRETED:  # NumPy has no bfloat16, and in float32 the order of its sums would show.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        total = tl.dot(a, b, total.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total
