"""Starts a child again when it dies or hangs, until it does so too often."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from tokenloom.cli.children import HEARTBEAT_SECONDS, Child
from tokenloom.runtime.errors import FatalError

# Before each restart in a row. A request that kills workers uses up three before it is failed.
_PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0)
_STEADY_SECONDS = 60.0  # A child that has worked for this long has all its restarts again.
_LEAST_START_SECONDS = 300.0
_TIMES_FIRST_START = 10
_TICK_SECONDS = HEARTBEAT_SECONDS / 2
_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, start: Callable[[], Child], children: list[Child]):
        """Starts the child at once. `children` holds whichever process is the child now."""
        self._start = start
        self._children = children
        self._started_at = time.monotonic()
        self.child = start()
        children.append(self.child)

    async def keep_running(
        self,
        silence: float,
        on_ready: Callable[[Child], Awaitable[None]],
        on_lost: Callable[[], None] = lambda: None,
        at_work: Callable[[], bool] = lambda: True,
        retry_failures: bool = True,
    ) -> None:
        """Raises FatalError if the child never starts, keeps dying, or comes back changed.

        It hangs if for `silence` seconds it sends no heartbeat, or is not `at_work`. Without
        `retry_failures`, an error that it reports itself is final.
        """
        await asyncio.wrap_future(self.child.ready)
        identity, title = self.child.identity, self.child.title
        first_start = time.monotonic() - self._started_at
        start_seconds = max(_LEAST_START_SECONDS, _TIMES_FIRST_START * first_start)
        deaths = 0
        while True:
            await on_ready(self.child)
            cause, worked = await self._watch(silence, at_work)
            on_lost()
            deaths = 0 if worked >= _STEADY_SECONDS else deaths
            while cause:
                if self.child.failure and not retry_failures:
                    raise FatalError(cause)
                if deaths == len(_PAUSES):
                    raise FatalError(f"{title} keeps dying, after {deaths} restarts: {cause}")
                _log.warning("Restarting %s: %s", title, cause)
                await asyncio.sleep(_PAUSES[deaths])
                deaths += 1
                cause = await self._restart(start_seconds)
            if self.child.identity != identity:
                raise FatalError(
                    f"{title} was restarted and would give other answers than before: a model's "
                    "files or its device have changed since it first started"
                )
            _log.info("Restarted %s", title)

    async def _watch(self, silence: float, at_work: Callable[[], bool]) -> tuple[str, float]:
        """Returns, once the child has ended, why that was and for how long it had worked.

        Time is counted in ticks, so that a parent which was itself held up blames no child.
        """
        ended = asyncio.wrap_future(self.child.ended)
        heartbeats, quiet, worked = self.child.heartbeats, 0.0, 0.0
        while quiet < silence:
            await asyncio.wait([ended], timeout=_TICK_SECONDS)
            if ended.done():
                return ended.result(), worked
            quiet += _TICK_SECONDS
            if self.child.heartbeats > heartbeats and at_work():
                heartbeats, quiet, worked = self.child.heartbeats, 0.0, worked + quiet
        await self._kill()
        return f"it hung for {silence:g} s", worked

    async def _restart(self, seconds: float) -> str:
        """Returns why it failed, or nothing."""
        dead = self.child
        try:
            self.child = self._children[self._children.index(dead)] = self._start()
            async with asyncio.timeout(seconds):
                await asyncio.wrap_future(self.child.ready)
        except TimeoutError:
            await self._kill()
            return f"it was not ready after {seconds:.0f} s"
        except (FatalError, OSError) as error:
            return str(error)
        return ""

    async def _kill(self) -> None:
        self.child.kill()
        await asyncio.wrap_future(self.child.ended)
