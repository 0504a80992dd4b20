"""`tokenloom serve`: a gateway in this process, and the other roles as its children."""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import click

from tokenloom.cli import gateway_flags, options, worker_flags
from tokenloom.cli.children import Child, as_flags, supervising
from tokenloom.runtime import hub, rpc
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.hub import ModelSource
from tokenloom.runtime.tasks import running
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_model.settings import WorkerSettings

_log = logging.getLogger(__name__)


@click.command()
@options.models
@options.option(
    "--redis-url",
    metavar="URL",
    show_default="the embedded queue",
    help="Pass batches through this Redis, so that other gateways and workers can join.",
)
@options.redis_prefix
@gateway_flags.flags
@worker_flags.flags
@options.logs()
def serve(models: tuple[ModelSource, ...], redis_url: str | None, **flags: Any) -> None:
    """Run the whole service: a gateway, a tokenizer worker and a worker for each model."""
    from tokenloom.cli.servers import run_until_signalled, wait_for_redis
    from tokenloom.runtime.queue.embedded import EmbeddedQueue
    from tokenloom.runtime.queue.redis import RedisQueue
    from tokenloom_gateway.app import serving

    reporter = options.start_reporting(flags)
    settings = options.settings_from(GatewaySettings, flags)
    worker_settings = options.settings_from(WorkerSettings, flags)
    rpc.check_port(settings.host, settings.port)
    if redis_url:
        wait_for_redis(redis_url)
    # Fetched once, here, so that every role reads the same revision.
    folders = {m.name: hub.fetch(m, weights=True, progress=reporter.progress) for m in models}
    arguments = {name: f"{name}={folder.absolute()}" for name, folder in folders.items()}
    log_level = {"log_level": flags["log_level"]}

    def start_worker(name: str, gateway_address: str) -> Child:
        values = dataclasses.asdict(worker_settings) | log_level | {"model": arguments[name]}
        values["memory_fraction"] = worker_settings.memory_fraction / len(models)
        values["redis_prefix"] = flags["redis_prefix"]
        values["embedded_queue"] = None if redis_url else gateway_address
        # The URL may hold a password, which a command line would show to every user.
        environment = {"TOKENLOOM_REDIS_URL": redis_url} if redis_url else {}
        return Child(f"the worker for {name}", ["worker", *as_flags(values)], environment)

    async def run(children: list[Child]) -> None:
        values = {"model": list(arguments.values()), "port": 0} | log_level
        children.append(Child("the tokenizer worker", ["tokenizer", *as_flags(values)]))
        tokenizer_address = await asyncio.wrap_future(children[0].ready)
        queue = RedisQueue(redis_url, flags["redis_prefix"]) if redis_url else EmbeddedQueue()
        async with serving(settings, tokenizer_address, queue) as gateway:
            children += (start_worker(name, gateway.worker_address) for name in folders)
            async with running(_fail_with_any(children)):
                for child in children:
                    await asyncio.wrap_future(child.ready)
                await gateway.become_ready(frozenset(folders))
                _log.info("Serving %s on %s", ", ".join(folders), gateway.address)
                reporter.ready(gateway.address)
                try:
                    await asyncio.Future()
                finally:  # Before the gateway goes, or they would report having lost it.
                    for child in children:
                        child.ask_to_stop()

    with supervising() as children:
        run_until_signalled(run(children))


async def _fail_with_any(children: Sequence[Child]) -> None:
    endings = [asyncio.wrap_future(child.ended) for child in children]
    try:
        raise FatalError(await next(asyncio.as_completed(endings)))
    finally:
        for ending in endings:
            ending.cancel()
