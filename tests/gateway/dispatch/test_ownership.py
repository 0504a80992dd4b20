"""The rules of who owns a request, one test each."""

import asyncio
import contextlib
import contextvars

import grpc
import pytest

from tests.support.rows import beams
from tokenloom.runtime.errors import RequestError, invalid
from tokenloom.runtime.padding import strip_padding
from tokenloom.runtime.queue.embedded import EmbeddedQueue
from tokenloom.v1 import generation_pb2, worker_pb2
from tokenloom_gateway.admission import capacity
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.attempts import Job, StrandedError
from tokenloom_gateway.dispatch.backlog import BATCH_ROWS, BATCH_TOKENS
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.feeder import Feeder
from tokenloom_gateway.dispatch.registry import Worker
from tokenloom_gateway.settings import GatewaySettings


def attempt(caller="a", prompt=(1,), job=None, bulk=False):
    job = job or Job(Caller(caller), bulk)
    return job.attempt(worker_pb2.Row(max_new_tokens=4), list(prompt), "f", asyncio.Event())


def step(of, position, token, finish=0):
    output = generation_pb2.Output(token_ids=[token], finish_reason=finish)
    update = worker_pb2.RowUpdate(
        attempt=of.id, position=position, output=output, last=bool(finish)
    )
    return worker_pb2.Step(updates=[update])


def cancels(worker):
    return list(worker.take_cancels())


class Gateway(Dispatcher):
    def __init__(self, **settings):
        super().__init__(EmbeddedQueue(), "gateway", GatewaySettings(**settings))

    def worker(self, fingerprint="f", cache_tokens=96):
        sizes = {"cache_tokens": cache_tokens, "block_tokens": 16, "max_sequences": 8}
        hello = worker_pb2.Hello(model="m", fingerprint=fingerprint, exact=True, **sizes)
        self.join(worker := Worker(hello))
        return worker

    def claimed_by(self, worker):
        self.submit([mine := attempt()])
        self.claim(worker, [mine.id])
        return mine


def test_the_first_claim_wins_and_anyone_else_is_told_to_cancel():
    gateway = Gateway()
    first, second = gateway.worker(), gateway.worker()
    mine = gateway.claimed_by(first)
    gateway.claim(second, [mine.id])
    assert cancels(second) == [mine.id]
    gateway.step(second, step(mine, 0, 66))
    gateway.step(first, step(mine, 0, 7))
    assert (cancels(first), cancels(second)) == ([], [mine.id])
    assert [list(output.token_ids) for output in mine.take_outputs()] == [[7]]


def test_a_worker_with_another_fingerprint_cannot_claim():
    gateway = Gateway()
    gateway.worker()
    mine = gateway.claimed_by(other := gateway.worker("g"))
    assert (mine.owner, cancels(other)) == (None, [mine.id])


def test_cancel_before_claim_frees_the_row():
    gateway = Gateway()
    worker = gateway.worker()
    gateway.submit([mine := attempt()])
    gateway.withdraw(mine)
    gateway.claim(worker, [mine.id])
    assert cancels(worker) == [mine.id]


def test_only_an_unfinished_attempt_is_cancelled_at_its_worker():
    gateway = Gateway()
    worker = gateway.worker()
    finished, unfinished = gateway.claimed_by(worker), gateway.claimed_by(worker)
    gateway.step(worker, step(finished, 0, 7, generation_pb2.FINISH_REASON_EOS))
    gateway.withdraw(finished)
    gateway.withdraw(unfinished)
    assert (cancels(worker), worker.claims) == ([unfinished.id], {})


def test_a_token_out_of_position_fails_the_attempt_rather_than_splicing():
    gateway = Gateway()
    mine = gateway.claimed_by(worker := gateway.worker())
    gateway.step(worker, step(mine, 1, 7))
    assert (mine.outputs, mine.error.code) == ({}, grpc.StatusCode.INTERNAL)


def test_a_rejection_is_final():
    gateway = Gateway()
    mine = gateway.claimed_by(worker := gateway.worker())
    gateway.reject(worker, worker_pb2.Reject(attempt=mine.id, error=invalid("no").to_proto()))
    assert (mine.error.code, str(mine.error)) == (grpc.StatusCode.INVALID_ARGUMENT, "no")


def test_a_closed_stream_frees_its_own_claims_and_the_last_one_strands_the_rest():
    gateway = Gateway()
    first, second = gateway.worker(), gateway.worker()
    lost, kept = gateway.claimed_by(first), gateway.claimed_by(second)
    gateway.submit([waiting := attempt()])
    gateway.leave(first)
    assert (lost.owner, lost.error, kept.owner, waiting.error) == (None, None, second, None)
    gateway.leave(second)
    assert isinstance(waiting.error, StrandedError)


def test_a_retry_carries_its_tokens_under_an_id_that_a_zombie_cannot_use():
    gateway = Gateway()
    first, second = gateway.worker(), gateway.worker()
    mine = gateway.claimed_by(first)
    gateway.step(first, step(mine, 0, 7))
    late = step(mine, 1, 66)
    gateway.leave(first)
    gateway.step(zombie := gateway.worker(), late)
    gateway.claim(second, [mine.id])
    gateway.step(second, step(mine, 1, 8))
    assert (mine.row.generated, cancels(zombie)) == ([7], [late.updates[0].attempt])
    assert mine.take_outputs()[0].token_ids == [7, 8]


@pytest.mark.parametrize(("replayed", "tokens"), [(7, [7, 8]), (66, [7])])
def test_beams_replay_and_what_was_delivered_is_checked_and_skipped(replayed, tokens):
    gateway = Gateway()
    first, second = gateway.worker(), gateway.worker()
    (mine := gateway.claimed_by(first)).row.beams.width = 2
    gateway.step(first, step(mine, 0, 7))
    gateway.leave(first)
    gateway.claim(second, [mine.id])
    gateway.step(second, step(mine, 0, replayed))
    assert (mine.row.generated, mine.strikes) == ([], 1)
    gateway.step(second, step(mine, 1, 8))
    assert (mine.take_outputs()[0].token_ids, bool(mine.error)) == (tokens, replayed != 7)


@pytest.mark.parametrize(
    ("clean", "progress", "fails"),
    [(False, False, True), (True, False, False), (False, True, False)],
)
def test_three_unclean_deaths_with_no_new_token_are_final(clean, progress, fails):
    gateway = Gateway()
    gateway.worker()
    gateway.submit([mine := attempt()])
    for position in range(3):
        assert not mine.error
        gateway.claim(worker := gateway.worker(), [mine.id])
        if progress:
            gateway.step(worker, step(mine, position, 7))
        gateway.leave(worker, clean)
    assert bool(mine.error) == fails


def test_a_new_token_clears_the_strikes_that_a_jobs_later_rows_would_inherit():
    gateway = Gateway()
    stranded = gateway.claimed_by(doomed := gateway.worker())
    gateway.leave(doomed)
    worker = gateway.worker()
    gateway.submit([again := attempt(job=stranded.job)])
    assert again.strikes == 1
    gateway.claim(worker, [again.id])
    gateway.step(worker, step(again, 0, 7))
    assert attempt(job=stranded.job).strikes == 0


def test_a_row_is_refused_once_the_pace_of_finished_rows_says_that_it_would_be_late():
    gateway, call = Gateway(), contextvars.Context()
    worker, rows = gateway.worker(), [attempt() for _ in range(80)]
    gateway.submit(rows)
    call.run(capacity.set_deadline, 0)
    for row in rows[:32]:
        call.run(gateway.submit, [attempt()])
        gateway.claim(worker, [row.id])
        gateway.step(worker, step(row, 0, 7, generation_pb2.FINISH_REASON_EOS))
    with pytest.raises(RequestError, match="80 rows ahead"):
        call.run(gateway.submit, [attempt()])
    gateway.submit([attempt()])  # It has no deadline.


def test_bulk_work_leaves_half_the_backlog_to_interactive_work():
    gateway = Gateway(max_backlog=4)
    gateway.worker()
    gateway.submit([attempt(bulk=True), attempt(bulk=True)])
    with pytest.raises(RequestError, match="2 for bulk work"):
        gateway.submit([attempt(bulk=True)])
    gateway.submit([attempt(), attempt()])


def test_the_backlog_is_bounded_and_running_requests_do_not_count():
    gateway = Gateway(max_backlog=2)
    gateway.claimed_by(gateway.worker())
    gateway.submit([attempt(), attempt()])
    with pytest.raises(RequestError, match="limit is 2") as caught:
        gateway.submit([attempt()])
    assert caught.value.code is grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(("width", "words"), [(5, None), (6, "KV cache"), (9, "at most 8")])
def test_a_row_must_fit_the_smallest_worker_by_that_workers_own_count(width, words):
    gateway = Gateway()
    gateway.worker(cache_tokens=9600)
    gateway.worker(cache_tokens=96)
    mine = attempt(prompt=[1] * 20)
    mine.row.beams.width = width
    assert (beams(mine.prompt, 4, width).peak_blocks > 6) == bool(words)
    with pytest.raises(RequestError, match=words) if words else contextlib.nullcontext():
        gateway.submit([mine])


class QueuedFeeder(Feeder):
    def __init__(self, *attempts):
        self.queue = EmbeddedQueue()
        super().__init__("f", self.queue, "gateway")
        for each in attempts:
            self.add(each)

    async def refill(self, workers):
        await super().refill([Worker(worker_pb2.Hello()) for _ in range(workers)])

    async def pop_all(self, name="f"):
        """The prompts of each batch in the queue."""
        batches = []
        while entry := (await self.queue.Pop(worker_pb2.PopRequest(fingerprint=name), None)).batch:
            batches.append(strip_padding(worker_pb2.Batch.FromString(entry).prompts))
        return batches


async def test_only_a_few_batches_are_in_the_queue_and_claims_refill_it():
    attempts = [attempt() for _ in range(BATCH_ROWS * 5)]
    feeder = QueuedFeeder(*attempts)
    await feeder.refill(workers=0)
    assert await feeder.pop_all() == []
    await feeder.refill(workers=1)
    assert [len(batch) for batch in await feeder.pop_all()] == [BATCH_ROWS] * 2
    for claimed in attempts[:BATCH_ROWS]:
        feeder.discard(claimed)
    await feeder.refill(workers=1)
    assert len(await feeder.pop_all()) == 1


async def test_a_burst_is_spread_over_workers_and_a_long_prompt_travels_alone():
    feeder = QueuedFeeder(*(attempt() for _ in range(6)))
    await feeder.refill(workers=3)
    assert [len(batch) for batch in await feeder.pop_all()] == [2, 2, 2]
    feeder = QueuedFeeder(attempt(), attempt(prompt=[1] * BATCH_TOKENS))
    await feeder.refill(workers=1)
    assert [len(batch) for batch in await feeder.pop_all()] == [1, 1]


async def test_an_interactive_attempt_waits_behind_no_bulk_batch():
    feeder = QueuedFeeder(*(attempt(bulk=True) for _ in range(BATCH_ROWS * 5)))
    await feeder.refill(workers=1)
    feeder.add(attempt(prompt=[9]))
    await feeder.refill(workers=1)
    assert await feeder.pop_all() == [[[9]]]
    assert [len(batch) for batch in await feeder.pop_all("f:bulk")] == [BATCH_ROWS] * 2


async def test_callers_take_turns():
    feeder = QueuedFeeder(*(attempt("bulk", [n]) for n in (1, 2, 3)), attempt("other", [9]))
    await feeder.refill(workers=1)
    assert await feeder.pop_all() == [[[1], [9], [2], [3]]]


async def test_a_batch_is_pushed_again_only_when_unclaimed_and_absent_twice_running():
    async def audit():
        await feeder.audit()
        await feeder.refill(workers=1)

    feeder = QueuedFeeder(attempt(prompt=[1]))
    for _ in range(4):
        await audit()
    assert await feeder.pop_all() == [[[1]]]
    await audit()
    assert await feeder.pop_all() == []
    feeder.add(attempt(prompt=[2]))
    await audit()
    assert await feeder.pop_all() == [[[1], [2]]]  # And it goes ahead of newer work.


async def test_suspects_go_out_one_at_a_time():
    suspects = [attempt(prompt=[n]) for n in (1, 2)]
    for each in suspects:
        each.row.suspect = True
    feeder = QueuedFeeder(*suspects, attempt(prompt=[3]))
    for expected in ([[[1], [3]]], []):
        await feeder.refill(workers=1)
        assert await feeder.pop_all() == expected
    feeder.end_trial(suspects[0])
    await feeder.refill(workers=1)
    assert await feeder.pop_all() == [[[2]]]


async def test_a_batch_that_nobody_wants_is_taken_out_of_the_queue():
    feeder = QueuedFeeder(mine := attempt())
    await feeder.refill(workers=1)
    feeder.discard(mine)
    await feeder.refill(workers=1)
    assert await feeder.pop_all() == []
