"""The queue on Redis: a list per fingerprint, and what each gateway advertises. All keys expire."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from redis import exceptions

from tokenloom.runtime.errors import FatalError, first_line
from tokenloom.runtime.queue import QueueError
from tokenloom.runtime.queue.redis_url import open_clients, where
from tokenloom.runtime.tasks import keeping_cancellation

START_SECONDS = 15.0
_KEY_SECONDS = 60


class RedisQueue:
    def __init__(self, url: str, prefix: str = "tokenloom"):
        self._gateways, self._lists = f"{prefix}:gateways", f"{prefix}:batches:"
        self._tickets, self._secrets = f"{prefix}:tickets", f"{prefix}:secrets:"
        self._secret: str | None = None
        self._ticket_digest: str | None = None
        self._clients = open_clients(url)
        self._redis = self._clients[0]
        self._where = where(url)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            with keeping_cancellation():
                yield
        except (exceptions.RedisError, OSError) as error:
            # A failed pipeline's message starts by quoting the command, and with it the prompts.
            reason = first_line(error).rpartition("caused error: ")[2]
            reason = reason.partition(", with args beginning")[0]  # So does "unknown command".
            raise QueueError(f"cannot use Redis at {self._where}: {reason}") from error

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

    def introduce(self, secret: str | None, ticket_digest: str) -> None:
        self._secret, self._ticket_digest = secret, ticket_digest

    async def advertise(self, address: str, seconds: float) -> None:
        """In one transaction, so that no worker finds the address without its secret."""
        with self._translated():
            now, commands = await self._now(), self._redis.pipeline()
            for key, member in ((self._gateways, address), (self._tickets, self._ticket_digest)):
                if member:
                    commands.zadd(key, {member: now + seconds})
                    commands.zremrangebyscore(key, "-inf", now).expire(key, _KEY_SECONDS)
            if self._secret and seconds:
                commands.set(self._secrets + address, self._secret, ex=_KEY_SECONDS)
            else:  # Also what a dead gateway at this address has left.
                commands.delete(self._secrets + address)
            await commands.execute()
            if not (seconds or await self.gateways()):  # Any ticket that is left is a dead one's.
                await self._redis.delete(self._tickets)

    async def _advertised(self, key: str) -> set[str]:
        with self._translated():
            members = await self._redis.zrangebyscore(key, await self._now(), "+inf")
        return {member.decode(errors="replace") for member in members}

    async def gateways(self) -> set[str]:
        return await self._advertised(self._gateways)

    async def ticket_digests(self) -> set[str]:
        return await self._advertised(self._tickets)

    async def secret_of(self, address: str) -> str | None:
        with self._translated():
            secret = await self._redis.get(self._secrets + address)
        return secret.decode(errors="replace") if secret else None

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
        for client in self._clients:
            await client.aclose()
