"""Chooses between the CPU and a GPU, and opens the back end there."""

import importlib.util
import logging
import os
from typing import Any

import torch

from tokenloom.runtime.errors import FatalError, first_line
from tokenloom_model.kernels.ops import CPU, Ops
from tokenloom_model.kernels.select import open_backend
from tokenloom_model.settings import WorkerSettings

_log = logging.getLogger(__name__)
_OLDEST_TRITON = (3, 6)


class _NoGpuError(Exception):
    """Says why the GPU cannot be used."""


def open_device(settings: WorkerSettings, threads: int) -> Ops[Any, Any]:
    if settings.device.startswith("cuda"):
        if settings.precision == "int8":
            raise FatalError(f"--precision int8 runs on the CPU, not on --device {settings.device}")
        if settings.backend != "auto":
            raise FatalError(
                f"--backend {settings.backend} runs on the CPU, not on --device {settings.device}"
            )
        try:
            return _open_gpu(settings)
        except _NoGpuError as error:
            raise FatalError(f"--device {settings.device} cannot be used: {error}") from error
    if (
        settings.device == settings.backend == "auto"
        and settings.precision != "int8"
        and _gpu_count()
    ):
        try:
            return _open_gpu(settings)
        except _NoGpuError as error:
            _log.warning("Running on the CPU, since the GPU cannot be used: %s", error)
    if settings.precision == "float16":
        raise FatalError("--precision float16 needs a GPU; the CPU has float32, bfloat16 and int8")
    return open_backend(settings.backend, threads, settings.precision, settings.screen_head)


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0


def _find_gpu(index: int) -> torch.device:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return CPU
    if not torch.version.cuda:
        raise _NoGpuError(f"torch {torch.__version__} is not a CUDA build")
    if index >= (count := _gpu_count()):
        raise _NoGpuError(f"torch sees {count} GPUs" if count != 1 else "torch sees only cuda:0")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise _NoGpuError(f"{torch.cuda.get_device_name(index)} is older than Ampere (sm_80)")
    return torch.device("cuda", index)


def _open_gpu(settings: WorkerSettings) -> Ops[Any, Any]:
    device = _find_gpu(int(settings.device.partition(":")[2] or 0))
    if not importlib.util.find_spec("triton"):
        raise _NoGpuError("Triton is not installed; a CUDA build of torch brings it")
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        raise _NoGpuError(f"it needs Triton 3.6 (torch 2.11) or newer, not {triton.__version__}")
    from tokenloom_model.kernels.cuda.ops import CudaOps

    try:
        return CudaOps(device, getattr(torch, settings.precision), settings.cublas)
    except Exception as error:  # It runs a first kernel, for which Triton needs a C compiler.
        raise _NoGpuError(f"a first kernel failed: {first_line(error)}") from error
