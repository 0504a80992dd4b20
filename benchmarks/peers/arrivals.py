"""Drives an engine that is stepped by its caller."""

import time
from collections import deque
from collections.abc import Callable

from benchmarks.workload import Request


def replay(
    requests: list[Request],
    add: Callable[[Request], object],
    busy: Callable[[], object],
    step: Callable[[], object],
) -> None:
    """Adds each request before the first step that starts after its arrival."""
    start, coming = time.perf_counter(), deque(requests)
    while coming or busy():
        if not busy():
            time.sleep(max(start + coming[0].arrival - time.perf_counter(), 0))
            add(coming.popleft())
        while coming and start + coming[0].arrival <= time.perf_counter():
            add(coming.popleft())
        step()
