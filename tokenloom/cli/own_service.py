"""The service that a command starts for one run: closed to everyone else, and restarted."""

import asyncio
import contextlib
import math
import os
import secrets
import sys
import threading
import time
from collections.abc import Coroutine, Iterator, Mapping
from typing import Any

from tokenloom.cli.children import Child, Supervisor, as_flags, supervising
from tokenloom.client.gateways import RETRY_SECONDS
from tokenloom.client.sync import Client
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.trust import new_secret

_SILENCE_SECONDS = 15.0


class _OwnClient(Client):
    def retry_for(self, seconds: float) -> None:
        """Also changes how long the calls that are open go on trying."""
        self._gateways.retry_timeout = seconds


@contextlib.contextmanager
def own_service(flags: Mapping[str, object], redis_url: str | None) -> Iterator[Client]:
    # Its own keys, or its short-lived worker would claim a standing deployment's requests.
    values = {**flags, "port": 0, "redis_prefix": f"tokenloom:run-{secrets.token_hex(8)}"}
    environment = {"TOKENLOOM_REDIS_URL": redis_url} if redis_url else {}
    key = new_secret()

    def start() -> Child:
        # Through a pipe, which no other user can read and which leaves nothing behind.
        keys, writing = os.pipe()
        with open(keys, "rb"):
            with open(writing, "w") as file:
                file.write(f"{key} {sys.maxsize}\n")
            arguments = ["serve", *as_flags(values), f"--api-keys=/dev/fd/{keys}"]
            return Child("the service", arguments, environment, [keys])

    with supervising(stop_seconds=10) as children:
        service = Supervisor(start, children)
        address = service.child.ready.result()
        values["port"] = address.rpartition(":")[2]  # Where the client will look for its successor.
        with _OwnClient(address, api_key=key) as client:
            client.list_models()  # A client retries only at an address that has answered once.
            with _in_background(_keep_running(service, client)):
                yield client


async def _keep_running(service: Supervisor, client: _OwnClient) -> None:
    lost_at: float | None = None

    def on_lost() -> None:
        nonlocal lost_at
        lost_at = time.monotonic()
        client.retry_for(math.inf)

    async def on_ready(child: Child) -> None:
        if lost_at:  # A call counts from its first failure, and may not have reconnected yet.
            client.retry_for(time.monotonic() - lost_at + _SILENCE_SECONDS + RETRY_SECONDS)

    try:
        await service.keep_running(_SILENCE_SECONDS, on_ready, on_lost, retry_failures=False)
    except FatalError:
        client.retry_for(0)
        service.child.ask_to_stop()
        raise


@contextlib.contextmanager
def _in_background(work: Coroutine[Any, Any, None]) -> Iterator[None]:
    """Runs it for as long as the block does. Its failure, being the cause, replaces the block's."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait([task]),))
    thread.daemon = True
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
        if not task.cancelled():
            task.result()
