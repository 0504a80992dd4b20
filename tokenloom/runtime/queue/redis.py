"""The queue on Redis: lists of batches, what gateways advertise, and slots. All keys expire."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from redis import asyncio as redis
from redis import exceptions
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tokenloom.runtime.errors import FatalError, first_line
from tokenloom.runtime.queue import QueueError
from tokenloom.runtime.tasks import keeping_cancellation

START_SECONDS = 15.0
_KEY_SECONDS = 60
_SENTINEL_PORT = 26379


class RedisQueue:
    def __init__(self, url: str, prefix: str = "tokenloom"):
        self._gateways, self._lists = f"{prefix}:gateways", f"{prefix}:batches:"
        self._tickets, self._secrets = f"{prefix}:tickets", f"{prefix}:secrets:"
        self._slots = f"{prefix}:prefixes"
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
            await commands.expire(self._slots, _KEY_SECONDS).execute()
            if not (seconds or await self.gateways()):  # Any ticket that is left is a dead one's.
                await self._redis.delete(self._tickets, self._slots)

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

    async def update_slots(self, writes: Mapping[int, int], reads: Sequence[int]) -> list[int]:
        words = [b"SET u32 #%d %d" % each for each in writes.items()]
        words += [b"GET u32 #%d" % slot for slot in reads]
        commands = self._redis.pipeline(transaction=False)
        commands.execute_command("BITFIELD", self._slots, *b" ".join(words).split())
        if writes:
            commands.expire(self._slots, _KEY_SECONDS)
        with self._translated():
            values, *_ = await commands.execute()
        return list(values[len(writes) :])

    async def pop(self, fingerprint: str, wait_seconds: float) -> bytes | None:
        with self._translated():
            popped = await self._redis.blpop([self._lists + fingerprint], wait_seconds)
        return bytes(popped[1]) if popped else None

    async def close(self) -> None:
        for client in self._clients:
            await client.aclose()


def where(url: str) -> str:
    """Names the server in a message, without the password."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] or parts.path


def open_clients(url: str) -> list[Any]:
    """The client to use, then any others that must be closed with it. Does no I/O."""
    # The client's own retries could push a batch twice.
    options = {"retry": Retry(NoBackoff(), 0), "socket_connect_timeout": 2, "socket_timeout": 5}
    try:
        if urlsplit(url).scheme.endswith("+sentinel"):
            clients = _through_sentinels(url, options)
        else:
            clients = [redis.from_url(url, **options)]
        clients[0].connection_pool.make_connection()  # Checks the URL's options.
    except (ValueError, TypeError):
        raise FatalError(
            "--redis-url must look like redis://:PASSWORD@HOST:PORT/DB, rediss://..., unix://PATH "
            "or redis+sentinel://HOST:PORT,HOST:PORT/MASTER/DB, with only options that redis-py "
            "knows and with any of / ? # @ in the password percent-encoded"
        ) from None
    return clients


def _through_sentinels(url: str, options: dict[str, Any]) -> list[Any]:
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    master, _, database = parts.path.strip("/").partition("/")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not master or not all(address.hostname for address in addresses):
        raise ValueError
    scheme = parts.scheme.removesuffix("+sentinel")
    settings = options | dict(parse_url(f"{scheme}://{login}{at}/{database}?{parts.query}"))
    if settings.pop("connection_class", None):
        settings["ssl"] = True
    own = {name: value for name, value in settings.items() if name.startswith("ssl")}
    own |= {name: settings.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    sentinels: Any = redis.Sentinel(
        [(str(address.hostname), address.port or _SENTINEL_PORT) for address in addresses],
        sentinel_kwargs=options | own | {"socket_timeout": 1},
    )
    return [sentinels.master_for(master, **settings), *sentinels.sentinels]
