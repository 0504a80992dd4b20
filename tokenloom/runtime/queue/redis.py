"""The queue on Redis: one list per fingerprint and one sorted set of gateways. All keys expire."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from redis import asyncio as redis
from redis import exceptions
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tokenloom.runtime.errors import FatalError, first_line
from tokenloom.runtime.queue import QueueError

START_SECONDS = 15.0
_KEY_SECONDS = 60


class RedisQueue:
    def __init__(self, url: str, prefix: str = "tokenloom"):
        self._gateways, self._lists = f"{prefix}:gateways", f"{prefix}:batches:"
        try:
            # The client's own retries could push a batch twice.
            self._redis: Any = redis.from_url(
                url, retry=Retry(NoBackoff(), 0), socket_connect_timeout=2, socket_timeout=5
            )
            pool: Any = self._redis.connection_pool
            pool.make_connection()  # Checks the URL's options, and does no I/O.
        except (ValueError, TypeError) as error:
            raise FatalError(
                "--redis-url must look like redis://HOST:PORT/DB, rediss://... or unix://PATH, "
                "with only options that redis-py knows"
            ) from error
        parts = urlsplit(url)
        self._where = parts.netloc.rpartition("@")[2] or parts.path  # Without the password.

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.RedisError, OSError) as error:
            raise QueueError(f"cannot use Redis at {self._where}: {first_line(error)}") from error

    async def wait_until_reachable(self, seconds: float = START_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                with self._translated():
                    await self._redis.ping()
                return
            except QueueError as error:
                refused = isinstance(error.__cause__, exceptions.AuthenticationError)
                if refused or time.monotonic() > deadline:
                    await self.close()
                    raise FatalError(str(error)) from error
            await asyncio.sleep(0.2)

    async def _now(self) -> float:
        """Redis's clock, so that hosts need not agree on the time."""
        seconds, microseconds = await self._redis.time()
        return float(seconds + microseconds / 1e6)

    async def advertise(self, address: str, seconds: float) -> None:
        with self._translated():
            now = await self._now()
            commands = self._redis.pipeline().zadd(self._gateways, {address: now + seconds})
            commands.zremrangebyscore(self._gateways, "-inf", now).expire(
                self._gateways, _KEY_SECONDS
            )
            await commands.execute()

    async def gateways(self) -> set[str]:
        with self._translated():
            addresses = await self._redis.zrangebyscore(self._gateways, await self._now(), "+inf")
        return {address.decode(errors="replace") for address in addresses}

    async def push(self, fingerprint: str, batch: bytes) -> None:
        key = self._lists + fingerprint
        with self._translated():
            await self._redis.pipeline().rpush(key, batch).expire(key, _KEY_SECONDS).execute()

    async def holds(self, fingerprint: str, batch: bytes) -> bool:
        with self._translated():
            return await self._redis.lpos(self._lists + fingerprint, batch) is not None

    async def remove(self, fingerprint: str, batch: bytes) -> None:
        with self._translated():
            await self._redis.lrem(self._lists + fingerprint, 0, batch)

    async def pop(self, fingerprint: str, wait_seconds: float) -> bytes | None:
        with self._translated():
            popped = await self._redis.blpop([self._lists + fingerprint], wait_seconds)
        return bytes(popped[1]) if popped else None

    async def close(self) -> None:
        await self._redis.aclose()
