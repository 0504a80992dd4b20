"""Chooses between the CPU and a GPU, and opens the back end there."""

import importlib.util
import logging
import os
from collections.abc import Callable
from typing import Any

import torch

from tokenloom.runtime.errors import FatalError, first_line
from tokenloom_model.backends.cpu.library import runnable_builds
from tokenloom_model.backends.cpu.ops import CpuOps
from tokenloom_model.backends.errors import WrongKernelError
from tokenloom_model.backends.gpu_presence import count_gpus
from tokenloom_model.backends.ops import CPU, Ops
from tokenloom_model.backends.reference import ReferenceOps
from tokenloom_model.settings import (
    AUTO_PRECISION,
    CODED_PRECISIONS,
    CPU_PRECISIONS,
    ROUNDED_PRECISIONS,
    STORED,
    WorkerSettings,
)

_log = logging.getLogger(__name__)
_OLDEST_TRITON = (3, 6)


def available_backends() -> list[str]:
    """The fastest comes last."""
    return ["reference", *(f"cpu-{build}" for build in runnable_builds())]


def open_backend(
    name: str,
    threads: int,
    precision: str = "float32",
    screen: bool = True,
    kv_precision: str = AUTO_PRECISION,
) -> Ops[Any, Any]:
    available = available_backends()
    if name == "auto":
        name = available[-1]
        if name == "reference":
            _log.warning(
                "This install has no native CPU kernels, so it runs on the slower reference "
                "operations and is not exact. Reinstall with a C++ compiler present to build them."
            )
    if name not in available:
        raise FatalError(f"--backend {name} cannot run here; choose from {', '.join(available)}")
    if name == "reference":
        if precision != "float32":
            raise FatalError(f"--precision {precision} needs the native CPU kernels")
        if kv_precision == "float16":
            raise FatalError("--kv-precision float16 needs the native CPU kernels")
        torch.set_num_threads(threads)
        return ReferenceOps()
    torch.set_num_threads(1)  # Torch's idle threads would spin on the kernels' cores.
    if kv_precision == AUTO_PRECISION:
        kv_precision = "float16" if precision in CODED_PRECISIONS else "float32"
    cache_type = getattr(torch, kv_precision)
    return CpuOps(name.removeprefix("cpu-"), threads, precision, screen, cache_type)


class _NoGpuError(Exception):
    """Says why the GPU cannot be used."""


def open_device(
    settings: WorkerSettings,
    threads: int,
    gpu_precision: Callable[[], str] = lambda: "float32",
    quantised: bool = False,
) -> Ops[Any, Any]:
    """`gpu_precision` says what `auto` is if a GPU is taken."""
    precision = settings.precision
    if settings.device.startswith("cuda"):
        if settings.backend != "auto":
            raise FatalError(
                f"--backend {settings.backend} runs on the CPU, not on --device {settings.device}"
            )
        try:
            return _open_gpu(settings, gpu_precision)
        except _NoGpuError as error:
            raise FatalError(f"--device {settings.device} cannot be used: {error}") from error
    if settings.device == settings.backend == "auto":
        gpus, fault = count_gpus()
        if gpus and precision in CPU_PRECISIONS:
            _log.info("Running on the CPU: %s takes a GPU only with --device cuda", precision)
        elif gpus:
            try:
                return _open_gpu(settings, gpu_precision)
            except _NoGpuError as error:
                fault = str(error)
        if fault:
            _log.warning("Running on the CPU, since the GPU cannot be used: %s", fault)
    if precision == "float16":
        raise FatalError(
            "--precision float16 needs a GPU; the CPU has float32, bfloat16, int8, int4 and stored"
        )
    if precision == AUTO_PRECISION:
        has_kernels = settings.backend != "reference" and runnable_builds()
        precision = STORED if quantised and has_kernels else "float32"
    return open_backend(
        settings.backend, threads, precision, settings.screen_head, settings.kv_precision
    )


def _find_gpu(index: int) -> torch.device:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return CPU
    count, fault = count_gpus()
    if fault:
        raise _NoGpuError(fault)
    if not torch.version.cuda:
        raise _NoGpuError(f"torch {torch.__version__} is not a CUDA build")
    if index >= count:
        raise _NoGpuError(f"torch sees {count} GPUs" if count != 1 else "torch sees only cuda:0")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise _NoGpuError(f"{torch.cuda.get_device_name(index)} is older than Ampere (sm_80)")
    return torch.device("cuda", index)


def _open_gpu(settings: WorkerSettings, gpu_precision: Callable[[], str]) -> Ops[Any, Any]:
    device = _find_gpu(int(settings.device.partition(":")[2] or 0))
    if not importlib.util.find_spec("triton"):
        raise _NoGpuError("Triton is not installed; a CUDA build of torch brings it")
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        raise _NoGpuError(f"it needs Triton 3.6 (torch 2.11) or newer, not {triton.__version__}")
    from tokenloom_model.backends.cuda.ops import CudaOps

    asked = settings.precision
    precision = gpu_precision() if asked in (AUTO_PRECISION, *CPU_PRECISIONS) else asked
    if settings.cublas and asked in CPU_PRECISIONS:
        raise FatalError(f"--cublas needs float weights, so it cannot run with --precision {asked}")
    if settings.kv_precision not in (AUTO_PRECISION, precision):
        raise FatalError(
            f"--kv-precision {settings.kv_precision} cannot be used on a GPU, "
            f"whose cache is in the type that the model computes in, {precision}"
        )
    rounds_to = asked if asked in ROUNDED_PRECISIONS else ""
    try:
        return CudaOps(device, getattr(torch, precision), settings.cublas, rounds_to)
    except WrongKernelError:
        raise
    except Exception as error:  # It runs a first kernel, for which Triton needs a C compiler.
        raise _NoGpuError(f"a first kernel failed: {first_line(error)}") from error
