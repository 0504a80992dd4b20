"""A worker's real stream to a gateway's real end of it."""

import asyncio

import grpc
import pytest

from tokenloom.runtime.queue.embedded import EmbeddedQueue
from tokenloom.runtime.trust import ANYONE
from tokenloom.v1 import worker_pb2 as pb
from tokenloom.v1.generation_pb2 import FINISH_REASON_LENGTH, Output
from tokenloom.v1.worker_pb2_grpc import add_WorkerServiceServicer_to_server
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.registry import STEPS_AHEAD
from tokenloom_gateway.dispatch.worker_service import WorkerService
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_model.serving.link import HeldSteps, Link


class Gateway(Dispatcher):
    def __init__(self):
        super().__init__(EmbeddedQueue(), "gateway", GatewaySettings())
        self.read = asyncio.Queue()

    def step(self, worker, step):
        self.read.put_nowait(step)

    def reject(self, worker, reject):
        self.read.put_nowait(reject)


@pytest.fixture
async def ends():
    gateway, server, heard = Gateway(), grpc.aio.server(), asyncio.Event()
    add_WorkerServiceServicer_to_server(WorkerService(gateway, 300), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    link = Link(address, ANYONE, pb.Hello(fingerprint="f"), lambda *_: heard.set(), lambda _: None)
    await heard.wait()
    yield link, gateway.read
    link.close()
    await asyncio.wait([link.task])
    await server.stop(None)


def update(position, index=0, last=False):
    output = Output(index=index, token_ids=[position], logprobs=[-position])
    output.finish_reason = FINISH_REASON_LENGTH if last else 0
    return pb.RowUpdate(attempt=1, position=position, output=output, last=last)


def tokens(steps):
    return [token for step in steps for each in step.updates for token in each.output.token_ids]


async def test_steps_that_outrun_a_gateway_are_joined_and_none_is_lost(ends):
    link, read = ends
    for position in range(10_000):
        link.send(pb.AttachRequest(step={"updates": [update(position)]}))
    steps = [await read.get() for _ in range(STEPS_AHEAD + 1)]
    assert tokens(steps) == list(range(10_000))
    assert len(steps[-1].updates) == 1


async def test_a_rejection_follows_the_tokens_that_were_held(ends):
    link, read = ends
    for position in range(100):
        link.send(pb.AttachRequest(step={"updates": [update(position)]}))
    link.send(pb.AttachRequest(reject={"attempt": 1}))
    *steps, last = [await read.get() for _ in range(STEPS_AHEAD + 2)]
    assert (tokens(steps), last) == (list(range(100)), pb.Reject(attempt=1))


def test_joining_keeps_outputs_apart_the_prompt_first_and_the_end_last():
    held = HeldSteps()
    report = pb.RowUpdate(attempt=1, prompt={"cached_tokens": 3})
    held.add(pb.Step(updates=[report, update(0), update(0, index=1)]))
    held.add(pb.Step(updates=[update(1), update(1, index=1), update(2, last=True)]))
    first, *joined, last = held.take().updates
    assert (first, last, bool(held)) == (report, update(2, last=True), False)
    assert [each.output for each in joined] == [
        Output(index=index, token_ids=[0, 1], logprobs=[0, -1]) for index in (0, 1)
    ]
