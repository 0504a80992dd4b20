"""A process's peak resident size."""

from pathlib import Path

import psutil


def peak_mib(process: psutil.Process) -> str:
    """Raises NoSuchProcess once it has ended."""
    if not psutil.LINUX:
        return "not measured"
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
        return f"{int(status.partition('VmHWM:')[2].split()[0]) / 1024:.0f} MiB"
    except (OSError, IndexError):
        raise psutil.NoSuchProcess(process.pid) from None
