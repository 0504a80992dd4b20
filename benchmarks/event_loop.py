"""One event loop for a whole run: gRPC goes on posting to every loop that has ever used it."""

import asyncio
import atexit
from collections.abc import Coroutine
from typing import Any

_runner = asyncio.Runner()
atexit.register(_runner.close)


def run(calls: Coroutine[Any, Any, Any]) -> Any:
    """As `asyncio.run`, it ends any task that is left over."""
    try:
        return _runner.run(calls)
    finally:
        if left := asyncio.all_tasks(_runner.get_loop()):
            for task in left:
                task.cancel()
            _runner.run(asyncio.wait(left))
