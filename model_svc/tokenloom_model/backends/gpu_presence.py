"""Asks torch for its GPUs, and finds out why if it cannot use one that the host has."""

import os
import shutil
import warnings
from pathlib import Path

import torch

from tokenloom.runtime.errors import first_line

DEVICES = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def count_gpus() -> tuple[int, str | None]:
    """How many torch can use. If that is none though there is one, also the cause."""
    # Torch tells of a driver that is too old or broken only in a warning, and only once.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available and torch.version.cuda:
        return torch.cuda.device_count(), None
    if available:
        return 0, f"torch {torch.__version__} is a ROCm build, and only CUDA is implemented"
    if caught:
        return 0, _driver_fault(str(caught[0].message))
    return 0, _why_unseen()


def _driver_fault(message: str) -> str:
    first_sentence = " ".join(message.split()).partition(". ")[0]
    return (
        f"{first_sentence}; torch {torch.__version__} needs a working driver for CUDA "
        f"{torch.version.cuda}, so update the driver or install a torch that matches it"
    )


def _why_unseen() -> str | None:
    # Unlike `is_available`, the count comes from NVML, which answers even if CUDA cannot start.
    listed, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if not listed and visible in ("", "-1"):  # The usual ways to ask for no GPU.
        return None
    has_driver = any(DEVICES.glob("nvidia[0-9]*")) or shutil.which("nvidia-smi")
    if not (has_driver or listed):
        if any(map(_is_nvidia_gpu, PCI_DEVICES.glob("*"))):
            return "the host has an NVIDIA GPU, but no driver, or this container was not given it"
        return None
    if not torch.version.cuda:
        return f"torch {torch.__version__} is not a CUDA build; install one"
    if not listed and visible:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which shows none"
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (RuntimeError, AssertionError) as error:
        return _driver_fault(first_line(error))
    return "torch sees no GPU"


def _is_nvidia_gpu(device: Path) -> bool:
    vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
    return vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS)
