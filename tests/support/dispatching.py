"""A real dispatcher whose queue and workers a test drives by hand."""

import asyncio

from tests.support.simulated_fleet import SharedQueue
from tokenloom.v1 import generation_pb2, worker_pb2
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.attempts import Job
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.registry import Worker
from tokenloom_gateway.settings import GatewaySettings

FULL = worker_pb2.Room(interactive={}, bulk={})


def text(seed, length):
    return list(range(seed * 100_000, seed * 100_000 + length))


class Gateway(Dispatcher):
    """Its workers are named by letters. Gateways on one `queue` have the same workers."""

    def __init__(self, names="abcd", queue=None, hello=None, **settings):
        self.queue, self.workers = queue or SharedQueue(), {}
        super().__init__(self.queue, "gateway", GatewaySettings(**settings))
        common = {"model": "m", "fingerprint": "f", "exact": True, "prefix_cache": True}
        common |= {"cache_tokens": 2**20, "block_tokens": 16, "max_sequences": 64}
        for name in names:
            own = common | {"own_list": f"own {name}", "home_list": name} | (hello or {})
            self.workers[name] = worker = Worker(worker_pb2.Hello(**own))
            self.join(worker)
            self.note_room(worker, worker_pb2.Room())

    def send(self, prompt, rows=1, caller="x", job=None, **row):
        job, wake = job or Job(Caller(caller), siblings=rows > 1), asyncio.Event()
        messages = [worker_pb2.Row(**{"max_new_tokens": 99} | row) for _ in range(rows)]
        self.submit(attempts := [job.attempt(each, prompt, "f", wake) for each in messages])
        return attempts[0] if rows == 1 else attempts

    async def feed(self):
        await self.feeders["f"].refill(self.registry.of_fingerprint("f"))

    async def lists(self):
        """Feeds the queue. Returns the ids in each list that has any."""
        await self.feed()
        return {
            name: [r.attempt for entry in entries for r in worker_pb2.Batch.FromString(entry).rows]
            for name, entries in self.queue.lists.items()
            if entries
        }

    async def start(self, *attempts, anyone="a"):
        """Has them claimed where they were sent. Returns the name of each one's list."""
        sent = {each: name for name, ids in (await self.lists()).items() for each in ids}
        self.queue.lists.clear()
        for attempt in attempts:
            name = sent[attempt.id].partition(":")[0]
            self.claim(self.workers[anyone if name == "f" else name], [attempt.id])
        await self.feed()
        return [sent[attempt.id] for attempt in attempts]

    def say(self, name, attempt_id, position, tokens, last=False):
        reason = generation_pb2.FINISH_REASON_LENGTH if last else 0
        output = generation_pb2.Output(token_ids=tokens, finish_reason=reason)
        update = worker_pb2.RowUpdate(
            attempt=attempt_id, position=position, output=output, last=last
        )
        self.step(self.workers[name], worker_pb2.Step(updates=[update]))

    async def answer(self, prompt, anyone="a", tokens=(7,), **options):
        """Runs one request to its end. Returns the name of the list that it went to."""
        (name,) = await self.start(attempt := self.send(prompt, **options), anyone=anyone)
        self.say(attempt.owner.hello.home_list, attempt.id, 0, tokens, last=True)
        await self.feed()
        return name
