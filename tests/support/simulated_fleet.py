"""Conversations through real dispatchers to fake workers, on a clock that jumps to each event."""

import asyncio
import random
import selectors
import sys
import time
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from unittest import mock

from tokenloom.runtime.padding import strip_padding
from tokenloom.v1 import generation_pb2, worker_pb2
from tokenloom.v1.status_pb2 import WorkerLoad
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.attempts import Job, next_change
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.registry import Worker
from tokenloom_gateway.settings import GatewaySettings

BLOCK, PLACES, CACHE_BLOCKS = 16, 32, 8000
PREFILL_SECONDS, STEP_SECONDS, REDIS_SECONDS = 0.0005, 0.03, 0.0005
HAS_ROOM, FULL = worker_pb2.Room(), worker_pb2.Room(interactive={}, bulk={})


class _JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 1000.0
        super().__init__(selector := selectors.SelectSelector())
        selector.select = self._jump

    def time(self):
        return self.now

    def _jump(self, seconds):
        self.now += seconds
        return []


class SharedQueue:
    """It counts the commands that Redis would get from gateways."""

    def __init__(self):
        self.commands = 0
        self.lists, self._poppers, self._slots = defaultdict(deque), defaultdict(deque), {}

    async def _send(self, commands):
        self.commands += commands
        await asyncio.sleep(REDIS_SECONDS)

    async def advertise(self, address, seconds):
        pass

    async def push(self, name, batch):
        await self._send(4)
        while self._poppers[name]:
            if not (popper := self._poppers[name].popleft()).done():
                return popper.set_result(batch)
        return self.lists[name].append(batch)

    async def holds(self, name, batch):
        await self._send(1)
        return batch in self.lists[name]

    async def remove(self, name, batch):
        await self._send(1)
        if batch in self.lists[name]:
            self.lists[name].remove(batch)

    async def update_slots(self, writes, reads):
        await self._send(1 + bool(writes))
        self._slots |= writes
        return [self._slots.get(slot, 0) for slot in reads]

    async def pop(self, name):
        if self.lists[name]:
            return self.lists[name].popleft()
        self._poppers[name].append(popper := asyncio.get_running_loop().create_future())
        return await popper


class FakeWorker:
    """It reads one prompt at a time, keeps the blocks used last, and answers with 7s."""

    def __init__(self, number, queue, gateways):
        self.requests = 0
        self._hello = worker_pb2.Hello(
            model="m",
            fingerprint="f",
            exact=True,
            prefix_cache=True,
            cache_tokens=2**20,
            block_tokens=BLOCK,
            max_sequences=PLACES,
            own_list=f"{number}",
            home_list=f"{number}:home",
            prefill_token_seconds=PREFILL_SECONDS,
        )
        self._links = {name: (each, Worker(self._hello)) for name, each in gateways.items()}
        self._cache, self._rows, self._unread = OrderedDict(), 0, 0
        self._reading, self._has_room = asyncio.Lock(), asyncio.Event()
        for gateway, worker in self._links.values():
            gateway.join(worker)
        self._has_room.set()
        self._told = None
        self._tasks = set()
        for work in (self._report(), *(self._pop(queue, n) for n in ("f", f"{number}:home"))):
            self._start(work)

    def kill(self):
        for task in self._tasks:
            task.cancel()
        for gateway, worker in self._links.values():
            gateway.leave(worker)

    def _start(self, work):
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _report(self):
        while True:
            self._tell_room()
            load = WorkerLoad(running=self._rows)
            for _, worker in self._links.values():
                worker.note_load(load)
            await asyncio.sleep(1)

    def _tell_room(self):
        if (room := HAS_ROOM if self._has_room.is_set() else FULL) is not self._told:
            self._told = room
            for gateway, worker in self._links.values():
                gateway.note_room(worker, room)

    def _count(self, rows=0, unread=0):
        self._rows, self._unread = self._rows + rows, self._unread + unread
        (
            self._has_room.set
            if self._rows < PLACES and self._unread < 256
            else self._has_room.clear
        )()
        asyncio.get_running_loop().call_later(0.05, lambda: self._tasks and self._tell_room())

    async def _pop(self, queue, name):
        while await self._has_room.wait():
            batch = worker_pb2.Batch.FromString(await queue.pop(name))
            gateway, worker = self._links[batch.gateway]
            gateway.claim(worker, [row.attempt for row in batch.rows])
            for row, prompt in zip(batch.rows, strip_padding(batch.prompts), strict=True):
                if row.attempt in worker.claims:
                    self._count(1, unread := len(prompt) - self._cached(prompt))
                    self._start(self._run(gateway, worker, row, prompt, unread))
            await asyncio.sleep(0.002)

    async def _run(self, gateway, worker, row, prompt, unread):
        async with self._reading:
            cached = self._cached(prompt)
            await asyncio.sleep((len(prompt) - cached) * PREFILL_SECONDS)
            self._keep(prompt)
        self._count(unread=-unread)
        await asyncio.sleep(row.max_new_tokens * STEP_SECONDS * (1 + self._rows / PLACES))
        self._keep(prompt + (answer := [7] * row.max_new_tokens))
        output = {"token_ids": answer, "finish_reason": generation_pb2.FINISH_REASON_LENGTH}
        updates = [{"prompt": {"cached_tokens": cached}}, {"output": output, "last": True}]
        gateway.step(
            worker, worker_pb2.Step(updates=[u | {"attempt": row.attempt} for u in updates])
        )
        self._count(rows=-1)
        self.requests += 1

    def _keys(self, tokens):
        key = 0
        for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
            yield (key := hash((key, *tokens[start : start + BLOCK])))

    def _cached(self, tokens):
        keys = list(self._keys(tokens))
        return BLOCK * next((n for n, key in enumerate(keys) if key not in self._cache), len(keys))

    def _keep(self, tokens):
        for key in reversed(list(self._keys(tokens))):
            self._cache[key] = self._cache.pop(key, None)
        while len(self._cache) > CACHE_BLOCKS:
            self._cache.popitem(last=False)


@dataclass
class Outcome:
    tally: Counter = field(default_factory=Counter)
    busiest: float = 0.0  # A worker's requests, against its share.
    commands: float = 0.0  # For each request.
    router_bytes: int = 0  # Of the gateway that has the most.

    @property
    def cached_share(self):
        """Of the earlier turns' tokens. The system prompt does not count."""
        return self.tally["cached"] / self.tally["earlier"]


@dataclass
class Simulation:
    gateways: int
    workers: int
    conversations: int = 6  # At once, for each worker.
    rounds: int = 1  # Of conversations, one after another.
    turns: int = 6
    system_tokens: int = 500
    think_seconds: float = 2.0
    replaced: float = 0.0  # The share of the workers that are killed and replaced each minute.
    routing: bool = True
    seed: int = 0

    def run(self):
        random.seed(self.seed)
        with asyncio.Runner(loop_factory=_JumpingLoop) as runner:
            loop = runner.get_loop()
            with mock.patch.object(time, "monotonic", loop.time):
                return runner.run(self._run())

    async def _run(self):
        queue, settings = SharedQueue(), GatewaySettings(prefix_routing=self.routing)
        gateways = {f"{n}": Dispatcher(queue, f"{n}", settings) for n in range(self.gateways)}
        workers = [FakeWorker(n, queue, gateways) for n in range(self.workers)]
        outcome, fronts = Outcome(), list(gateways.values())

        async def churn():
            for number in range(self.workers, 10**9 if self.replaced else 0):
                await asyncio.sleep(random.expovariate(self.replaced * self.workers / 60))
                workers.pop(random.randrange(len(workers))).kill()
                workers.append(FakeWorker(number, queue, gateways))

        tasks = [asyncio.create_task(each) for each in (churn(), *(g.run() for g in fronts))]
        count = self.workers * self.conversations
        await asyncio.gather(*(self._talk(fronts, outcome) for _ in range(count)))
        assert not [task.exception() for task in tasks if task.done() and task.exception()]
        requests = count * self.rounds * self.turns
        outcome.busiest = max(worker.requests for worker in workers) * self.workers / requests
        outcome.commands = queue.commands / requests
        tables = (gateway.feeders["f"].router._holders for gateway in fronts)
        outcome.router_bytes = max(
            sys.getsizeof(table) + sum(map(sys.getsizeof, (*table, *table.values())))
            for table in tables
        )
        return outcome

    async def _talk(self, gateways, outcome):
        for _ in range(self.rounds):
            tokens, earlier = list(range(self.system_tokens)), 0
            for _ in range(self.turns):
                await asyncio.sleep(random.uniform(0, 2 * self.think_seconds))
                tokens = tokens + random.choices(range(10, 50_000), k=random.randint(20, 400))
                row = worker_pb2.Row(max_new_tokens=random.randint(20, 200))
                attempt = Job(Caller("a")).attempt(row, tokens, "f", asyncio.Event())
                with random.choice(gateways).running([attempt]):
                    while not attempt.complete:
                        await next_change(attempt)
                cached = attempt.report.cached_tokens - self.system_tokens
                outcome.tally.update(earlier=earlier, cached=min(max(cached, 0), earlier))
                tokens = tokens + attempt.tokens[0]
                earlier = len(tokens) - self.system_tokens
