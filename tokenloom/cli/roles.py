"""The commands that run one role each."""

import asyncio
import logging
import signal
import sys
from functools import partial
from typing import Any

import click

from tokenloom.cli import gateway_flags, options, worker_flags
from tokenloom.cli.options import option
from tokenloom.runtime import hub, rpc
from tokenloom.runtime.hub import ModelSource
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_model.settings import WorkerSettings

_REDIS_HELP = "The Redis that carries batches, such as redis://127.0.0.1:6379."
_log = logging.getLogger(__name__)


@click.command()
@option("--tokenizer", metavar="HOST:PORT", required=True, help="The tokenizer worker.")
@option("--redis-url", metavar="URL", required=True, help=_REDIS_HELP)
@options.redis_prefix
@gateway_flags.flags
@options.logs()
def gateway(tokenizer: str, redis_url: str, **flags: Any) -> None:
    """Run one gateway."""
    from tokenloom.cli.servers import run_until_signalled, wait_for_redis
    from tokenloom.runtime.queue.redis import RedisQueue
    from tokenloom_gateway.app import serving

    reporter = options.start_reporting(flags)
    settings = options.settings_from(GatewaySettings, flags)
    rpc.check_port(settings.host, settings.port)
    wait_for_redis(redis_url)

    async def run() -> None:
        queue = RedisQueue(redis_url, flags["redis_prefix"])
        async with serving(settings, tokenizer, queue) as running:
            await running.become_ready()
            _log.info("Gateway ready on %s", running.address)
            reporter.ready(running.address)
            await asyncio.Future()

    run_until_signalled(run())


@click.command()
@options.models
@options.host
@option("--port", type=options.PORT, default=50052, help="The port to listen on.")
@options.logs()
def tokenizer(models: tuple[ModelSource, ...], host: str, port: int, **flags: Any) -> None:
    """Run one tokenizer worker."""
    from tokenloom.cli.servers import run_until_signalled
    from tokenloom_tokenizer.encoder import Encoder
    from tokenloom_tokenizer.service import serving

    reporter = options.start_reporting(flags)
    rpc.check_port(host, port)
    encoders = {
        model.name: Encoder(hub.fetch(model, weights=False, progress=reporter.progress))
        for model in models
    }

    async def run() -> None:
        async with serving(encoders, host, port) as address:
            _log.info("Tokenizer worker ready on %s", address)
            reporter.ready(address)
            await asyncio.Future()

    run_until_signalled(run())


@click.command()
@option("--model", type=options.Models(), default=options.DEFAULT_MODEL, help=options.MODEL_HELP)
@option("--redis-url", metavar="URL", help=f"{_REDIS_HELP}  [required]")
@click.option("--embedded-queue", hidden=True)  # How `serve` names the gateway that holds it.
@options.redis_prefix
@worker_flags.flags
@options.logs()
def worker(model: ModelSource, redis_url: str, embedded_queue: str, **flags: Any) -> None:
    """Run one model worker."""
    from tokenloom.cli.servers import wait_for_redis
    from tokenloom.runtime.queue.embedded import EmbeddedQueueClient
    from tokenloom.runtime.queue.redis import RedisQueue

    if not (redis_url or embedded_queue):
        raise click.UsageError("Missing option '--redis-url'.")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))  # How a server is stopped.
    reporter = options.start_reporting(flags)
    if redis_url:
        wait_for_redis(redis_url)
    folder = hub.fetch(model, weights=True, progress=reporter.progress)
    reporter.progress(f"Loading {model.name}", 0, 1)

    from tokenloom_model.serving.worker import run_worker
    from tokenloom_model.startup import load

    settings = options.settings_from(WorkerSettings, flags)
    loaded = load(model.name, folder, settings, reporter.progress)
    _log.info("Model worker ready for %s", model.name)
    reporter.ready()
    if redis_url:
        run_worker(loaded, partial(RedisQueue, redis_url, flags["redis_prefix"]))
    else:
        run_worker(loaded, partial(EmbeddedQueueClient, embedded_queue))
