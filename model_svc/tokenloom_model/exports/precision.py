"""Decides the precision that a folder runs at. The command line asks too, so it loads no torch."""

import dataclasses
from pathlib import Path

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.manifest import is_export, read_manifest
from tokenloom_model.settings import AUTO_PRECISION, WorkerSettings


def with_precision_of(folder: Path, settings: WorkerSettings) -> WorkerSettings:
    """Settles `auto`, and refuses the settings that an export cannot run with."""
    asked = settings.precision
    if not is_export(folder):
        precision = WorkerSettings.precision if asked == AUTO_PRECISION else asked
        return dataclasses.replace(settings, precision=precision)
    precision = read_manifest(folder).precision
    opening = f"the export {folder} is in {precision}, so it cannot run with"
    if asked not in (AUTO_PRECISION, precision):
        raise FatalError(
            f"{opening} --precision {asked}; leave the flag out, or use the model it was made from"
        )
    if precision != "float32" and settings.backend == "reference":
        raise FatalError(f"{opening} --backend reference, which takes only a float32 export")
    if precision == "int8" and settings.device.startswith("cuda"):
        raise FatalError(
            f"{opening} --device {settings.device}, which takes a float32 or bfloat16 export"
        )
    return dataclasses.replace(settings, precision=precision)
