"""What a gateway does so that one caller, or one request, cannot hold up the rest."""

import asyncio
import contextvars

import pytest

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.padding import strip_padding
from tokenloom.runtime.queue.embedded import EmbeddedQueue
from tokenloom.v1 import generation_pb2, worker_pb2
from tokenloom.v1.worker_pb2 import Room
from tokenloom_gateway.admission import capacity
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.attempts import Job
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.registry import Worker
from tokenloom_gateway.settings import GatewaySettings

A, B = Caller("a"), Caller("b")
FULL_OF_A = Room(interactive={"new_caller": 2, "callers": [{"caller": A.id}]})


class Gateway(Dispatcher):
    def __init__(self, **settings):
        self.queue = EmbeddedQueue()
        super().__init__(self.queue, "gateway", GatewaySettings(**settings))

    def worker(self, room, exact=True):
        sizes = {"cache_tokens": 9600, "block_tokens": 16, "max_sequences": 4}
        name = f"own {len(list(self.registry))}"
        hello = worker_pb2.Hello(model="m", fingerprint="f", exact=exact, own_list=name, **sizes)
        self.join(worker := Worker(hello))
        self.note_room(worker, room)
        return worker

    def send(self, caller, rows=1, token=1, bulk=False):
        job, wake = Job(caller, bulk), asyncio.Event()
        messages = [worker_pb2.Row(max_new_tokens=4) for _ in range(rows)]
        self.submit(attempts := [job.attempt(row, [token], "f", wake) for row in messages])
        return attempts

    def run(self, worker, attempt, last=False):
        self.claim(worker, [attempt.id])
        output = generation_pb2.Output(token_ids=[7])
        updates = [{"prompt": {}}, {"output": output, "last": last}]
        self.step(worker, worker_pb2.Step(updates=[u | {"attempt": attempt.id} for u in updates]))

    async def popped(self, name):
        """Feeds the queue, and empties a list. Returns the first token of each row."""
        await self.feeders["f"].refill(list(self.registry))
        tokens = []
        while entry := (await self.queue.Pop(worker_pb2.PopRequest(fingerprint=name), None)).batch:
            tokens += [ids[0] for ids in strip_padding(worker_pb2.Batch.FromString(entry).prompts)]
        return tokens


async def test_a_full_worker_is_offered_what_it_asks_for_however_long_the_backlog():
    gateway = Gateway()
    worker = gateway.worker(FULL_OF_A)
    gateway.send(A, 200)
    assert await gateway.popped("own 0") == []
    late = gateway.send(B, 5, token=9)
    assert await gateway.popped("own 0") == [9, 9]
    gateway.claim(worker, [each.id for each in late[:2]])
    assert await gateway.popped("own 0") == []  # Its report does not count those yet.
    gateway.note_room(worker, FULL_OF_A)
    assert await gateway.popped("own 0") == [9, 9]


async def test_a_small_request_is_offered_past_its_own_callers_large_one():
    gateway = Gateway()
    worker = gateway.worker(FULL_OF_A)
    large = gateway.send(A, 200)[0].job
    gateway.send(A, token=9)
    own = {"caller": A.id, "new_request": 2, "requests": {large.group.id: 0}}
    gateway.note_room(worker, Room(interactive={"callers": [own]}))
    assert await gateway.popped("own 0") == [9]


async def test_nothing_is_offered_while_a_worker_has_room_for_its_priority():
    gateway = Gateway()
    gateway.worker(Room(interactive={"new_caller": 2}, bulk={"new_caller": 2}))
    gateway.worker(Room(bulk={}))
    gateway.send(B, token=8)
    gateway.send(B, token=9, bulk=True)
    assert await gateway.popped("own 0") == [9]


async def test_an_offer_is_a_copy_and_the_first_claim_takes_both_out_of_the_queue():
    gateway = Gateway()
    worker = gateway.worker(FULL_OF_A)
    (mine,) = gateway.send(B)
    await gateway.popped("none")
    gateway.claim(worker, [mine.id])
    assert (await gateway.popped("own 0"), await gateway.popped("f")) == ([], [])


async def test_an_offer_that_is_lost_is_made_again():
    gateway = Gateway()
    gateway.worker(FULL_OF_A)
    gateway.send(B, token=9)
    for expected in ([9], [], [9]):
        assert await gateway.popped("own 0") == expected
        await gateway.feeders["f"].audit()


async def test_a_large_request_takes_turns_in_the_backlog_and_single_ones_keep_their_order():
    gateway = Gateway()
    gateway.worker(Room())
    gateway.send(A, 200)
    for token in (7, 8, 9):
        gateway.send(A, token=token)
    assert (await gateway.popped("f"))[:7] == [1, 7, 1, 8, 1, 9, 1]


@pytest.mark.parametrize(("exact", "moved"), [(True, [1, 2]), (False, [2, 3])])
async def test_rows_that_wait_on_a_full_worker_move_to_an_idle_one(exact, moved):
    gateway = Gateway()
    full = gateway.worker(Room(), exact)
    rows = [gateway.send(A, token=token)[0] for token in range(4)]
    gateway.claim(full, ids := [each.id for each in rows])
    gateway.run(full, rows[1])
    gateway.note_room(full, Room(interactive={}, waiting=[*ids[1:], 12345]))
    other = gateway.worker(Room())
    gateway.rebalance("f")
    assert await gateway.popped("f") == []
    gateway.note_room(other, Room(half_empty=True))
    gateway.rebalance("f")
    assert await gateway.popped("f") == moved
    assert full.take_cancels() == {ids[each] for each in moved}
    assert (rows[1].row.generated, rows[1].strikes) == ([7] * exact, 0)


@pytest.mark.parametrize("bulk", [False, True])
def test_a_caller_that_fills_the_backlog_gets_no_other_refused(bulk):
    gateway = Gateway(max_backlog=128 if bulk else 64)
    gateway.worker(FULL_OF_A)
    for _ in range(64):
        gateway.send(A, bulk=bulk)
    with pytest.raises(RequestError, match="limit is 64"):
        gateway.check_room(A, bulk)
    gateway.check_room(B, bulk)
    gateway.send(B, 32, bulk=bulk)
    gateway.send(Caller("c"), bulk=bulk)


def test_large_requests_that_fill_the_backlog_get_no_single_one_refused():
    gateway = Gateway(max_backlog=64)
    gateway.worker(FULL_OF_A)
    gateway.send(A, 64)
    gateway.send(A)
    with pytest.raises(RequestError, match="limit is 64"):
        gateway.send(A, 2)


def test_any_number_of_callers_cannot_double_the_backlog():
    gateway = Gateway(max_backlog=64)
    gateway.worker(FULL_OF_A)
    with pytest.raises(RequestError, match="127 rows wait"):  # noqa: PT012
        for caller in range(200):
            gateway.send(Caller(str(caller)))


def test_a_deadline_is_not_judged_by_rows_that_the_request_would_pass():
    async def overloaded():
        worker, rows = gateway.worker(FULL_OF_A), [gateway.send(A)[0] for _ in range(200)]
        for row in rows[:40]:
            gateway.run(worker, row, last=True)
        await gateway.popped("none")

    gateway, call = Gateway(), contextvars.Context()
    asyncio.run(overloaded())
    call.run(capacity.set_deadline, 0)
    call.run(gateway.send, B)
    with pytest.raises(RequestError, match="rows ahead"):
        call.run(gateway.send, A)
