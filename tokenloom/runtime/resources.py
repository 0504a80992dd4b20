"""The memory and processors that this process may really use, under cgroups v1 or v2."""

import ctypes
import gc
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, any of which may hold the tightest limit."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be claimed. Cached files count as free, since they can be dropped."""
    available: int = psutil.virtual_memory().available
    for group in _cgroups("memory", root):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit[0].isdigit():
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                files = sum(int(stat.get(f"{prefix}{s}_file", 0)) for s in ("active", "inactive"))
                available = min(available, int(limit[0]) - int(usage[0]) + files)
    return max(available, 0)


def available_cores(root: Path = Path("/")) -> int:
    """Physical cores within affinity and quota. A second thread on a core adds no arithmetic."""
    cores: int = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu", root):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                # Rounded down: threads that outrun the quota are all stopped mid-step.
                cores = min(cores, math.floor(int(quota) / int(period)))
    return max(cores, 1)


def release_freed_memory() -> None:
    """glibc keeps what large work has freed, where it counts against a container's limit."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def tune_garbage_collector() -> None:
    """Sets aside what there is now, and waits for more new objects than a full step has at once.

    Otherwise each step's would soon count as old, and full collections would read every row's
    tokens. Real garbage is still collected about as often as by default.
    """
    gc.freeze()
    gc.set_threshold(10_000, 2, 2)
    gc.enable()
