"""Huge pages from the system, and a head start on claiming them. It loads no torch."""

import contextlib
import ctypes
import mmap
import os
import sys
import threading

HUGE_PAGE = 2 << 20
_PIECE = 32 << 20  # Between two, the thread needs the GIL and may be stopped.
_LOWEST_PRIORITY = 19


def new_region(size: int) -> memoryview:
    """Zeros that start at a huge page, and take no memory until they are written."""
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel without huge pages refuses the advice.
            region.madvise(mmap.MADV_HUGEPAGE)
    start = -_address(memoryview(region)) % HUGE_PAGE
    return memoryview(region)[start : start + size]


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


class HeadStart:
    """The system takes longer to give fresh pages than the kernels take to fill them. So a thread
    writes to a region's first pages, with whatever time the processors have to spare.
    """

    def __init__(self) -> None:
        self._begun: tuple[memoryview, threading.Thread] | None = None

    def begin(self, size: int, claimed: int) -> None:
        region = new_region(size)
        thread = threading.Thread(target=self._claim, args=(region[:claimed],), daemon=True)
        self._begun = region, thread
        thread.start()

    def take(self) -> memoryview | None:
        """Ends it. The region is all zeros, and is given only once."""
        if not self._begun:
            return None
        (region, thread), self._begun = self._begun, None
        thread.join()
        return region

    def _claim(self, pages: memoryview) -> None:
        if sys.platform == "linux":  # Elsewhere, a priority is the whole process's.
            with contextlib.suppress(OSError):  # A sandbox may forbid it.
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        for start in range(0, len(pages), _PIECE):
            if self._begun:
                ctypes.memset(_address(pages) + start, 0, min(_PIECE, len(pages) - start))


for_weights = HeadStart()  # It begins before there is a back end to own it.
