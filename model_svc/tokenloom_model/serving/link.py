"""A worker's stream to one gateway."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable

import grpc

from tokenloom.runtime.queue import Consumer, QueueError
from tokenloom.runtime.rpc import internal_channel
from tokenloom.runtime.tasks import running
from tokenloom.runtime.trust import Trust
from tokenloom.v1.worker_pb2 import AttachRequest, AttachResponse, Hello, RowUpdate, Step
from tokenloom.v1.worker_pb2_grpc import WorkerServiceStub
from tokenloom_model.scheduling.rows import Row

_OUTBOX_MESSAGES = 4096
_QUIET_SECONDS = 3.0  # A gateway writes at least once a second.


class HeldSteps:
    """Joins steps for a gateway that is behind, so that it pays for each row and not each token."""

    def __init__(self) -> None:
        self._step = Step()
        self._latest: dict[tuple[int, int], RowUpdate] = {}  # By attempt and output.

    def __bool__(self) -> bool:
        return bool(self._step.updates)

    def add(self, step: Step) -> None:
        for update in step.updates:
            key = update.attempt, update.output.index
            if (before := self._latest.get(key)) and _continues(before, update):
                before.output.MergeFrom(update.output)
            else:
                self._step.updates.append(update)
                self._latest[key] = self._step.updates[-1]

    def take(self) -> Step:
        taken, self._step, self._latest = self._step, Step(), {}
        return taken


def _continues(before: RowUpdate, update: RowUpdate) -> bool:
    """An attempt's last update stays apart, since it must follow those of all its outputs."""
    return (
        before.HasField("output")
        and update.HasField("output")
        and update.position == before.position + len(before.output.token_ids)
        and not update.last
    )


class Link:
    """Messages may be sent at once; they wait in the outbox until the stream is up."""

    def __init__(
        self,
        address: str,
        trust: Trust,
        hello: Hello,
        on_message: Callable[["Link", Iterable[int]], None],
        on_close: Callable[["Link"], None],
        queue: Consumer | None = None,
    ):
        """A secret that the gateway has put in the `queue` takes the place of the worker's own."""
        self.address = address
        self.rows: dict[int, Row] = {}  # What is claimed over this stream, by attempt.
        self.last_sent = 0.0
        self.failure = ""
        self._last_heard = -_QUIET_SECONDS
        self._on_message = on_message
        self._held = HeldSteps()
        self._steps_sent = self._steps_allowed = 0
        self._outbox: asyncio.Queue[tuple[AttachRequest, Callable[[], None] | None]]
        self._outbox = asyncio.Queue(_OUTBOX_MESSAGES)
        self.task = asyncio.create_task(self._run(trust, queue))
        self.task.add_done_callback(lambda _: on_close(self))
        self.send(AttachRequest(hello=hello))

    @property
    def up(self) -> bool:
        return time.monotonic() - self._last_heard < _QUIET_SECONDS

    def send(self, message: AttachRequest, on_written: Callable[[], None] | None = None) -> None:
        """gRPC would buffer thousands of Steps, and a new row's claim would wait behind them."""
        self.last_sent = time.monotonic()
        if message.HasField("step") and self._ahead:
            self._held.add(message.step)
        else:
            self._release()
            self._post(message, on_written)

    def close(self, failure: str = "") -> None:
        self.failure = failure
        self.task.cancel()

    @property
    def _ahead(self) -> bool:
        return 0 < self._steps_allowed <= self._steps_sent

    def _release(self) -> None:
        if self._held:
            self._post(AttachRequest(step=self._held.take()))

    def _post(self, message: AttachRequest, on_written: Callable[[], None] | None = None) -> None:
        self._steps_sent += message.HasField("step")
        try:
            self._outbox.put_nowait((message, on_written))
        except asyncio.QueueFull:
            self.close("it has stopped reading")

    async def _run(self, trust: Trust, queue: Consumer | None) -> None:
        try:  # Read for each stream, since a gateway that restarts makes up another.
            if queue and (secret := await queue.secret_of(self.address)):
                trust = dataclasses.replace(trust, secret=secret)
        except QueueError as error:
            if not trust.configured:
                self.failure = str(error)
                return
        async with internal_channel(self.address, trust) as channel:
            call = WorkerServiceStub(channel).Attach(metadata=trust.metadata)
            try:
                async with running(self._write(call)):
                    async for message in call:
                        self._last_heard = time.monotonic()
                        self._steps_allowed = message.steps_allowed
                        if not self._ahead:
                            self._release()
                        self._on_message(self, message.cancel)
            except grpc.aio.AioRpcError as error:
                self.failure = error.details() or error.code().name

    async def _write(
        self, call: "grpc.aio.StreamStreamCall[AttachRequest, AttachResponse]"
    ) -> None:
        # When the stream ends, the reader is told why.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                message, on_written = await self._outbox.get()
                await call.write(message)
                if on_written:
                    on_written()
