"""Decides the precision that a folder runs at. The command line asks too, so it loads no torch."""

import contextlib
import dataclasses
import math
from collections import Counter
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.manifest import is_export, read_manifest
from tokenloom.runtime.model_config import TextConfig
from tokenloom_model.settings import AUTO_PRECISION, CPU_PRECISIONS, WorkerSettings

_16_BIT = {"BF16": "bfloat16", "F16": "float16"}  # By their names in a safetensors file.


def gpu_precision(folder: Path, quantised: bool = False) -> str:
    """What `auto` is on a GPU: the 16-bit type of the config or of most weights, or float32.

    Quantised weights would gain nothing from float32, which has no tensor cores.
    """
    config = TextConfig(folder)
    if (stated := config.get("dtype") or config.get("torch_dtype")) in _16_BIT.values():
        return str(stated)
    values: Counter[str] = Counter()
    for path in folder.glob("model*.safetensors"):
        # Loading names a file that cannot be read.
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            for tensor in map(file.get_slice, file.keys()):
                values[tensor.get_dtype()] += math.prod(tensor.get_shape())
    most = max(values, key=values.__getitem__, default="")
    return _16_BIT.get(most, "bfloat16" if quantised else "float32")


def with_precision_of(folder: Path, settings: WorkerSettings) -> WorkerSettings:
    """Settles `auto` for an export, and refuses the settings that it cannot run with."""
    asked = settings.precision
    if not is_export(folder):
        return settings
    precision = read_manifest(folder).precision
    opening = f"the export {folder} is in {precision}, so it cannot run with"
    if asked not in (AUTO_PRECISION, precision):
        raise FatalError(
            f"{opening} --precision {asked}; leave the flag out, or use the model it was made from"
        )
    if precision != "float32" and settings.backend == "reference":
        raise FatalError(f"{opening} --backend reference, which takes only a float32 export")
    if precision in CPU_PRECISIONS and settings.device.startswith("cuda"):
        raise FatalError(
            f"{opening} --device {settings.device}, which takes a float32 or bfloat16 export"
        )
    return dataclasses.replace(settings, precision=precision)
