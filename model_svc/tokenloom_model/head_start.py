"""Begins to claim a GGUF model's memory before torch is imported, which leaves a core idle."""

from pathlib import Path

from tokenloom.runtime.model_files import is_gguf
from tokenloom.runtime.resources import available_memory
from tokenloom_model.backends.cpu import pages
from tokenloom_model.settings import AUTO_PRECISION, STORED, WorkerSettings

_MOST_BYTES = 2 << 30  # About what there is time for. A worker that takes a GPU gives it back.
_PADDING = 256 << 20


def claim_memory(folder: Path, settings: WorkerSettings) -> None:
    as_stored = is_gguf(folder) and settings.precision in (AUTO_PRECISION, STORED)
    if not as_stored or settings.device.startswith("cuda"):
        return
    from tokenloom.runtime.gguf_files.tensors import read_tensors  # It loads `gguf`.

    # Vectors are not packed, and float32 may be held in half its size.
    matrices = [each.info for each in read_tensors(folder).values() if len(each.info.shape) == 2]
    size = sum(info.bytes for info in matrices if info.type.name != "F32")
    # Loading will count what is claimed as in use, and must still find room for the whole model.
    if (claimed := min(size, _MOST_BYTES, (available_memory() - size) // 2)) > 0:
        pages.for_weights.begin(size + _PADDING, claimed)
