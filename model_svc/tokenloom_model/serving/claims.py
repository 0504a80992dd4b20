"""Which gateway each row belongs to: claims rows, routes their events and drops them."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterable

import grpc
from google.protobuf.message import DecodeError

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.padding import strip_padding
from tokenloom.v1.worker_pb2 import AttachRequest, Batch, Claim, Reject, Step
from tokenloom_model.scheduling.rows import Event, Failure, Row, Update
from tokenloom_model.serving import wire
from tokenloom_model.serving.link import Link
from tokenloom_model.serving.loop import HEARTBEAT_SECONDS, EngineLoop
from tokenloom_model.startup import LoadedModel

_log = logging.getLogger(__name__)


class Claims:
    def __init__(self, model: LoadedModel, engine: EngineLoop):
        self._model = model
        self._engine = engine
        self._links: dict[str, Link] = {}
        self._owners: dict[Row, tuple[Link, int]] = {}
        self._last_failure = ("", "")

    def dial(self, address: str) -> Link:
        if address not in self._links:
            self._links[address] = Link(address, wire.hello(self._model), self._drop, self._closed)
        return self._links[address]

    def accept(self, entry: bytes) -> None:
        """Claims a popped batch and starts its rows. Losing the claim shows as a cancel."""
        try:
            batch = Batch.FromString(entry)
            items = list(zip(batch.rows, strip_padding(batch.prompts), strict=True))
        except (DecodeError, ValueError):
            items = []
        if not items:
            _log.warning("Dropped a damaged queue entry of %d bytes", len(entry))
            return
        link = self.dial(batch.gateway)
        items = [(message, ids) for message, ids in items if message.attempt not in link.rows]
        link.send(AttachRequest(claim=Claim(attempts=[message.attempt for message, _ in items])))
        rows = []
        for message, prompt in items:
            try:
                row = wire.read_row(message, prompt, self._model)
            except RequestError as error:
                self._reject(link, message.attempt, error)
            else:
                link.rows[message.attempt] = row
                self._owners[row] = link, message.attempt
                rows.append(row)
        self._engine.add(rows)

    def publish(self, events: list[Event]) -> None:
        """Sends each gateway one message for the step. Only the engine's loop prompts this."""
        requests: defaultdict[Link, AttachRequest] = defaultdict(AttachRequest)
        last_event = {event.row: event for event in events}
        for event in events:
            if event.row not in self._owners:
                continue  # Cancelled while the step ran.
            link, attempt = self._owners[event.row]
            if isinstance(event, Failure):
                self._reject(link, attempt, RequestError(grpc.StatusCode.INTERNAL, event.message))
                self._forget(link, attempt)
            else:
                update = requests[link].step.updates.add(attempt=attempt)
                wire.write_event(event, update)
                if isinstance(event, Update) and event.finish and event is last_event[event.row]:
                    update.last = True
                    self._forget(link, attempt)
        for link in self._links.values():
            if link in requests:
                link.send(requests[link])
            elif time.monotonic() - link.last_sent > HEARTBEAT_SECONDS / 2:
                link.send(AttachRequest(step=Step()))

    async def close(self) -> None:
        tasks = [link.task for link in self._links.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _reject(self, link: Link, attempt: int, error: RequestError) -> None:
        link.send(AttachRequest(reject=Reject(attempt=attempt, error=error.to_proto())))

    def _forget(self, link: Link, attempt: int) -> Row:
        row = link.rows.pop(attempt)
        del self._owners[row]
        return row

    def _drop(self, link: Link, attempts: Iterable[int]) -> None:
        self._engine.remove([self._forget(link, each) for each in attempts if each in link.rows])

    def _closed(self, link: Link) -> None:
        if link.failure and (link.rows or self._last_failure != (link.address, link.failure)):
            _log.info("No stream to the gateway at %s: %s", link.address, link.failure)
        self._last_failure = link.address, link.failure
        del self._links[link.address]
        self._drop(link, list(link.rows))
