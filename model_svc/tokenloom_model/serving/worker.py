"""Runs a model worker: the engine on the calling thread and the network on another."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Callable

from tokenloom.runtime.queue import Consumer
from tokenloom.runtime.stopping import SIGNALS
from tokenloom.runtime.tasks import running
from tokenloom_model.scheduling.rows import Event
from tokenloom_model.serving.loop import EngineLoop
from tokenloom_model.serving.network import Network
from tokenloom_model.serving.settings import ServingSettings
from tokenloom_model.startup import ServedModel

_FLUSH_SECONDS = 2.0
_log = logging.getLogger(__name__)


class _DrainedError(Exception):
    """Ends the engine's loop."""


def run_worker(
    model: ServedModel,
    open_queues: Callable[[], list[Consumer]],
    settings: ServingSettings,
    heartbeat: Callable[[], None] = lambda: None,
) -> None:
    """Returns after a signal, once drained. Call it on the main thread.

    `heartbeat` is called every second, unless the engine is stuck inside a step.
    If the engine raises, the streams are left to close with the process, as in any unclean death.
    """
    engine = EngineLoop(model.engine)
    network = Network(model, engine, settings)
    loop = asyncio.new_event_loop()
    engine_stopped = threading.Event()

    async def keep_beating() -> None:
        while True:
            if not network.hung:
                heartbeat()
            await asyncio.sleep(1)

    async def serve() -> None:
        try:
            async with running(keep_beating()):
                await network.run(open_queues())
            raise _DrainedError
        except Exception as error:
            engine.fail(error)
        await network.until_hung()
        if not engine_stopped.is_set():
            _log.error("The engine is stuck inside a step; exiting without it")
            os._exit(1)

    def publish(events: list[Event]) -> None:
        loop.call_soon_threadsafe(network.publish, events)

    for each in SIGNALS:  # Through the loop: a plain handler would wait for a kernel to return.
        loop.add_signal_handler(each, network.stop.ask, each)
    threading.Thread(
        target=loop.run_until_complete, args=(serve(),), name="network", daemon=True
    ).start()
    try:
        with contextlib.suppress(_DrainedError):
            engine.run(publish)
    finally:
        engine_stopped.set()
    if model.engine.offloader:
        model.engine.offloader.close(_FLUSH_SECONDS)
    blocks = model.engine.scheduler.blocks
    _log.info("Model worker stopped with %d blocks in use", blocks.size - blocks.available)
