"""Runs an asyncio server until it is told to stop."""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine
from typing import Any

from tokenloom.runtime.queue.redis import RedisQueue


def run_until_signalled(server: Coroutine[Any, Any, None]) -> None:
    async def run() -> None:
        task = asyncio.ensure_future(server)

        def stop() -> None:
            if not task.cancelling():  # A second signal must not cut the clean-up short.
                task.cancel()

        loop, signals = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)
        for number in signals:
            loop.add_signal_handler(number, stop)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await task
        finally:  # A signal that came while the loop closed would print a traceback.
            for number in signals:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_IGN)

    asyncio.run(run())


def wait_for_redis(url: str) -> None:
    """Raises FatalError if it does not answer in time, before any model is fetched or loaded."""

    async def check() -> None:
        queue = RedisQueue(url)
        await queue.wait_until_reachable()
        await queue.close()

    asyncio.run(check())
