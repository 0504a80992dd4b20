"""Runs a gateway as --gateway-processes processes: the first starts and supervises the others.

Each is a whole gateway with a worker port of its own. The kernel deals the public ports'
connections out among them.
"""

import asyncio
import contextlib
import json
import os
import pickle
import threading
from collections.abc import AsyncIterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from tokenloom.cli import children, server_flags
from tokenloom.cli.children import Child, Supervisor
from tokenloom.cli.servers import redis_queue, run_until_signalled, unless_stopped
from tokenloom.runtime.resources import tune_garbage_collector
from tokenloom.runtime.stopping import Stop
from tokenloom.runtime.tasks import all_of, running
from tokenloom.runtime.trust import Trust
from tokenloom_gateway.settings import GatewaySettings

if TYPE_CHECKING:
    from tokenloom_gateway.admission.callers import Access
    from tokenloom_gateway.admission.counts import SharedCounts
    from tokenloom_gateway.app import Gateway

_SILENCE_SECONDS = 15.0
_EXIT_SECONDS = 3.0
_PASSED_ON = ("redis_url", "redis_prefix", "log_level", "log_format")


@dataclass
class Roles:
    """What a gateway is told of the other roles. It changes only under `serve`."""

    tokenizer: str
    models: list[str] = field(default_factory=list)  # That must have a worker for it to be ready.
    tokenizer_lost: bool = False
    notice_seconds: float = 0.0  # How long a tokenizer worker that hangs may go unnoticed.
    supervised: dict[str, str] = field(default_factory=dict)  # By model, its worker's fingerprint.

    async def apply(self, gateway: "Gateway") -> None:
        gateway.dispatcher.supervised |= self.supervised
        if self.tokenizer_lost:
            gateway.tokenizer_lost()
        else:
            await gateway.tokenizer_ready(self.tokenizer, self.notice_seconds)


@dataclass
class Setup:
    """All that one process needs."""

    settings: GatewaySettings
    access: "Access"
    trust: Trust
    flags: Mapping[str, Any]
    roles: Roles

    def serving(
        self, counts: "SharedCounts | None"
    ) -> contextlib.AbstractAsyncContextManager["Gateway"]:
        from tokenloom.runtime.queue.embedded import EmbeddedQueue
        from tokenloom_gateway.app import serving

        url = self.flags["redis_url"]
        queue = redis_queue(url, self.flags["redis_prefix"]) if url else EmbeddedQueue()
        tune_garbage_collector()
        return serving(self.settings, self.access, self.roles.tokenizer, queue, self.trust, counts)


class Gateways:
    def __init__(self, first: "Gateway", setup: Setup, counts: "SharedCounts | None"):
        self.first, self.roles = first, setup.roles
        self.processes: list[Child] = []
        self._setup, self._counts = setup, counts
        self._worker_addresses: dict[int, str] = {}
        numbers = range(1, setup.settings.gateway_processes)
        self._others = {n: Supervisor(partial(self._start, n), self.processes) for n in numbers}
        self._keeping: asyncio.Task[object] | None = None

    async def worker_addresses(self) -> str:
        """Of every process, once each listens."""
        for number, other in self._others.items():
            if number not in self._worker_addresses:
                self._worker_addresses[number] = await asyncio.wrap_future(other.child.ready)
        return ",".join([self.first.worker_address, *self._worker_addresses.values()])

    async def become_ready(self) -> None:
        await self.worker_addresses()
        await self.first.become_ready(frozenset(self.roles.models))

    def supervise(self, model: str, fingerprint: str) -> None:
        self.roles.supervised[model] = self.first.dispatcher.supervised[model] = fingerprint
        self._tell_others()

    def tokenizer_lost(self) -> None:
        self.roles.tokenizer_lost = True
        self._tell_others()
        self.first.tokenizer_lost()

    async def tokenizer_ready(self, address: str, notice_seconds: float) -> None:
        self.roles.tokenizer, self.roles.notice_seconds = address, notice_seconds
        self.roles.tokenizer_lost = False
        self._tell_others()
        await self.first.tokenizer_ready(address, notice_seconds)

    async def keep_running(self) -> None:
        """Raises FatalError if a process cannot be kept so."""

        async def keep(number: int, other: Supervisor) -> None:
            assert self._counts
            on_lost = partial(self._counts.clear, number)
            await other.keep_running(_SILENCE_SECONDS, lambda child: asyncio.sleep(0), on_lost)

        await self.worker_addresses()
        self._keeping = asyncio.current_task()
        await all_of(keep(*each) for each in self._others.items())

    async def drain(self, stop: Stop) -> None:
        if self._keeping:
            self._keeping.cancel()
        for child in self.processes:
            child.ask_to_stop()
        ended = [asyncio.wrap_future(child.ended) for child in self.processes]
        await self.first.drain(stop)
        if ended:
            async with stop.grace(self._setup.settings.drain_timeout + _EXIT_SECONDS):
                await asyncio.wait(ended)
            for child in self.processes:
                child.hurry()

    def _tell_others(self) -> None:
        for child in self.processes:
            child.tell(json.dumps(asdict(self.roles)))

    def _start(self, number: int) -> Child:
        """Its set-up goes in a file with no name, since flags would show secrets to every user."""
        assert self._counts
        settings = self._setup.settings.of_process(number, *self.first.ports)
        address = self._worker_addresses.get(number)
        if address and not self._setup.flags["redis_url"]:  # Its workers know only that one.
            settings = replace(settings, worker_port=int(address.rpartition(":")[2]))
        flags = {name: self._setup.flags[name] for name in _PASSED_ON}
        flags |= server_flags.telemetry_for_children(self._setup.flags)
        with open(os.memfd_create("tokenloom-setup"), "w+b") as file:
            pickle.dump(replace(self._setup, settings=settings, flags=flags), file)
            file.seek(0)
            passed = [file.fileno(), self._counts.descriptor]
            arguments = ["gateway-process", *map(str, (number, *passed))]
            return Child(f"gateway process {number}", arguments, descriptors=passed)


@contextlib.asynccontextmanager
async def serving(setup: Setup) -> AsyncIterator[Gateways]:
    from tokenloom_gateway.app import shared_counts

    counts = shared_counts(setup.settings, setup.access)
    async with setup.serving(counts) as first:
        gateways = Gateways(first, setup, counts)
        try:
            async with running(gateways.keep_running()):
                yield gateways
        finally:
            await asyncio.to_thread(children.stop_all, gateways.processes)


@click.command("gateway-process", hidden=True)
@click.argument("number", type=int)
@click.argument("setup_file", type=int)
@click.argument("counts_file", type=int)
@click.option("--supervised", is_flag=True)
def gateway_process(number: int, setup_file: int, counts_file: int, supervised: bool) -> None:
    """Run one more process of the gateway that starts it."""
    from tokenloom_gateway.admission.counts import SharedCounts

    with open(setup_file, "rb") as file:
        setup: Setup = pickle.load(file)
    flags = {**setup.flags, "supervised": True, "host": "127.0.0.1"}
    server_flags.start_telemetry("gateway", flags, process=number)
    counts = SharedCounts(counts_file, setup.settings.gateway_processes, number)

    async def run(stop: Stop) -> None:
        async with setup.serving(counts) as gateway, running(_follow_roles(gateway)):
            await setup.roles.apply(gateway)
            await unless_stopped(stop, gateway.models_listed())
            async with running(children.keep_reporting_ready(gateway.worker_address, "")):
                async with running(gateway.answer_for_children(frozenset(setup.roles.models))):
                    await stop.asked.wait()
                await gateway.drain(stop)

    run_until_signalled(run)


async def _follow_roles(gateway: "Gateway") -> None:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def listen() -> None:
        while True:
            loop.call_soon_threadsafe(lines.put_nowait, children.told_by_parent())

    threading.Thread(target=listen, daemon=True).start()
    while True:
        await Roles(**json.loads(await lines.get())).apply(gateway)
