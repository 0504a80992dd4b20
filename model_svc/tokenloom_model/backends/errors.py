"""A failure of the GPU ends the worker: after most, no further call on the device can succeed."""

import contextlib
from collections.abc import Iterator

from tokenloom.runtime.errors import FatalError, first_line


class WrongKernelError(FatalError):
    """A kernel ran, and its result is far from the reference's."""


@contextlib.contextmanager
def fatal_if_the_gpu_fails() -> Iterator[None]:
    """Torch, cuBLAS and Triton all raise RuntimeError, and all name CUDA in it."""
    try:
        yield
    except RuntimeError as error:
        cause = first_line(error)
        if "CUDA" not in cause:
            raise
        if "out of memory" in cause:
            raise FatalError(
                "the GPU is out of memory; lower --memory-fraction, --kv-cache-tokens or "
                "--step-tokens, or stop what else uses it"
            ) from error
        raise FatalError(f"the GPU failed, so this worker cannot go on: {cause}") from error
