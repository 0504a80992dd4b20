"""How a tokenizer worker with no secret and no TLS tells a gateway from a stranger.

Each gateway makes up a ticket, shows it in every call, and vouches for its digest in two places:
in Redis, and by listening on a socket that is named after it. The socket is in Linux's abstract
namespace, which reaches exactly as far as loopback does, and the kernel says whose it is.
"""

import asyncio
import contextlib
import os
import socket
import struct
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from tokenloom.runtime.queue.outage import Outage
from tokenloom.runtime.trust import digest

_REMEMBERED_SECONDS = 600.0  # After its last use.
_PEER = struct.Struct("iII")  # Process, user and group.


def _socket_name(ticket_digest: str) -> str:
    return f"\0tokenloom-ticket-{ticket_digest}"


@contextlib.asynccontextmanager
async def vouching_on_this_host(ticket: str) -> AsyncIterator[None]:
    name = _socket_name(digest(ticket))
    async with await asyncio.start_unix_server(lambda reader, writer: writer.close(), name):
        yield


def _vouched_on_this_host(ticket_digest: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(_socket_name(ticket_digest)):
            return False
        peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
    return _PEER.unpack(peer)[1] in (os.geteuid(), 0)


class Tickets:
    """A ticket that has passed is remembered, so that its gateway does not notice Redis fail."""

    def __init__(self, read_redis: Callable[[], Awaitable[set[str]]] | None = None):
        self._read_redis = read_redis
        self._last_used: dict[str, float] = {}
        self._in_redis: set[str] = set()
        self._read_at = 0.0
        self._reading = asyncio.Lock()
        self._outage = Outage()

    async def check(self, ticket: str) -> bool:
        shown, lately = digest(ticket), time.monotonic() - _REMEMBERED_SECONDS
        self._last_used = {each: at for each, at in self._last_used.items() if at > lately}
        known = shown in self._last_used or _vouched_on_this_host(shown)
        if known := known or shown in await self._vouched_in_redis():
            self._last_used[shown] = time.monotonic()
        return known

    async def _vouched_in_redis(self) -> set[str]:
        """Calls that wait together share one read, so a flood of guesses costs Redis little."""
        asked_at = time.monotonic()
        async with self._reading:
            if self._read_redis and self._read_at <= asked_at:
                self._read_at, self._in_redis = time.monotonic(), set()
                with self._outage:
                    self._in_redis = await self._read_redis()
            return self._in_redis
