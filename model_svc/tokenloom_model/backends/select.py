"""Chooses the back end."""

import logging
from typing import Any

import torch

from tokenloom.runtime.errors import FatalError
from tokenloom_model.backends.cpu.library import runnable_builds
from tokenloom_model.backends.cpu.ops import CpuOps
from tokenloom_model.backends.ops import Ops
from tokenloom_model.backends.reference import ReferenceOps

_log = logging.getLogger(__name__)


def available_backends() -> list[str]:
    """The fastest comes last."""
    return ["reference", *(f"cpu-{build}" for build in runnable_builds())]


def open_backend(
    name: str, threads: int, precision: str = "float32", screen: bool = True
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
        torch.set_num_threads(threads)
        return ReferenceOps()
    torch.set_num_threads(1)  # Torch's idle threads would spin on the kernels' cores.
    return CpuOps(name.removeprefix("cpu-"), threads, precision, screen)
