"""How much of a GPU's memory is free."""

import gc
from collections.abc import Callable

import torch

_SPARE_BYTES = 256 << 20  # For the driver, and for what the allocator rounds up.


def free_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return max(torch.cuda.mem_get_info(device)[0] - _SPARE_BYTES, 0)


def free_at_peak(device: torch.device, trial: Callable[[], object]) -> int:
    """What stays free at the trial's peak, and while its result lives. That is then let go.

    The driver is asked as well as torch, because kernels and graphs take memory behind its back.
    """
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    result = trial()
    free = free_bytes(device)
    passing = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    del result
    gc.collect()
    torch.cuda.empty_cache()
    return max(free - passing, 0)
