"""Runs an asyncio server until it is told to stop."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from tokenloom.runtime.stopping import SIGNALS, Stop

try:
    from uvloop import new_event_loop
except ImportError:  # A checkout that was never installed can still answer requests.
    from asyncio import new_event_loop  # type: ignore[assignment]

if TYPE_CHECKING:
    from tokenloom.runtime.queue.redis import RedisQueue

T = TypeVar("T")


class _StoppedEarlyError(Exception):
    pass


def run_until_signalled(server: Callable[[Stop], Coroutine[Any, Any, None]]) -> None:
    async def run() -> None:
        loop, stop = asyncio.get_running_loop(), Stop()
        for number in SIGNALS:
            loop.add_signal_handler(number, stop.ask, number)
        try:
            await server(stop)
        except _StoppedEarlyError:
            pass
        finally:  # A signal that came while the loop closed would print a traceback.
            for number in SIGNALS:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_IGN)

    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(run())


async def unless_stopped(stop: Stop, step: Awaitable[T]) -> T:
    """For a step of starting up. A signal then ends the server at once: it has nothing to drain."""
    task, asked = asyncio.ensure_future(step), asyncio.ensure_future(stop.asked.wait())
    try:
        await asyncio.wait([task, asked], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise _StoppedEarlyError
        return task.result()
    finally:
        task.cancel()
        asked.cancel()


def redis_queue(url: str, prefix: str = "") -> "RedisQueue":
    """Imports the library only now, since the embedded queue has no need of it."""
    from tokenloom.runtime.queue.redis import RedisQueue

    return RedisQueue(url, prefix)


def wait_for_redis(url: str) -> None:
    """Raises FatalError if it does not answer in time, before any model is fetched or loaded."""

    async def check() -> None:
        queue = redis_queue(url)
        await queue.wait_until_reachable()
        await queue.close()

    asyncio.run(check())
