"""Which gateway each row belongs to: claims rows, routes their events and drops them."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

import grpc

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.guiding import constraint_of
from tokenloom.v1 import worker_pb2
from tokenloom.v1.worker_pb2 import AttachRequest, Claim, Reject
from tokenloom_model.scheduling.rows import Event, Failure, Row, Update
from tokenloom_model.serving import wire
from tokenloom_model.serving.compiling import Compiler, Outcomes, Unready
from tokenloom_model.serving.link import Link
from tokenloom_model.serving.loop import EngineLoop
from tokenloom_model.serving.telemetry import Telemetry
from tokenloom_model.startup import ServedModel


class Claims:
    def __init__(self, model: ServedModel, engine: EngineLoop):
        self.telemetry = Telemetry(model)
        self.batches = 0  # How many it has claimed.
        self.unanswered: set[Row] = set()  # The rows that have had no event yet.
        self._model = model
        self._engine = engine
        self._owners: dict[Row, tuple[Link, int]] = {}
        self._suspect: Row | None = None
        self._compiler = Compiler(self._settle)

    def __len__(self) -> int:
        return len(self._owners)

    def attempts(self) -> dict[Row, int]:
        return {row: attempt for row, (_, attempt) in self._owners.items()}

    def accept(self, link: Link, items: list[tuple[worker_pb2.Row, list[int]]]) -> asyncio.Event:
        """Claims rows and starts them, which sets the event. Losing a claim shows as a cancel."""
        self.batches += 1
        claim, rows, unready, rejections = Claim(), [], [], []
        for message, prompt in items:
            if message.attempt in link.rows or (message.suspect and self._suspect):
                continue  # Left unclaimed, a second suspect is pushed again.
            claim.attempts.append(message.attempt)
            matcher = constraint_of(self._model.matchers, message)
            try:
                row = wire.read_row(message, prompt, self._model, matcher)
            except RequestError as error:
                rejections.append((message.attempt, error))
                continue
            self.unanswered.add(row)
            self.telemetry.claimed(row, message.traceparent)
            link.rows[message.attempt] = row
            self._owners[row] = link, message.attempt
            self._suspect = row if message.suspect else self._suspect
            if matcher:
                unready.append(Unready(row, matcher, message.generated[:]))
            else:
                rows.append(row)
        started = asyncio.Event()

        def start() -> None:
            self._settle(dict.fromkeys(rows))
            if unready:
                self._compiler.start(unready, started.set)
            else:
                started.set()

        # Only once the claim is out: a row that killed this process sooner would earn no strike.
        link.send(AttachRequest(claim=claim), on_written=start)
        for attempt, refusal in rejections:
            self._reject(link, attempt, refusal)
        return started

    def publish(self, events: list[Event]) -> None:
        """Sends each gateway one message for the step."""
        self.telemetry.stepped(events)
        requests: defaultdict[Link, AttachRequest] = defaultdict(AttachRequest)
        last_event = {event.row: event for event in events}
        self.unanswered.difference_update(last_event)
        for event in events:
            if event.row not in self._owners:
                continue  # Cancelled while the step ran.
            link, attempt = self._owners[event.row]
            if isinstance(event, Failure):
                codes = grpc.StatusCode
                code = codes.INVALID_ARGUMENT if event.invalid else codes.INTERNAL
                self._fail(event.row, RequestError(code, event.message))
                continue
            update = requests[link].step.updates.add(attempt=attempt)
            wire.write_event(event, update)
            if isinstance(event, Update):
                if event.row is self._suspect and event.row.width == 1:
                    self._suspect = None  # A token of beams may be just a replay.
                if event.finish and event is last_event[event.row]:
                    update.last = True
                    self._forget(link, attempt)
        for link, request in requests.items():
            link.send(request)

    def drop(self, link: Link, attempts: Iterable[int]) -> None:
        if rows := [self._forget(link, each) for each in attempts if each in link.rows]:
            self._engine.remove(rows)

    def _settle(self, outcomes: Outcomes) -> None:
        """Starts or fails those of the rows that have not been cancelled meanwhile."""
        for row, error in outcomes.items():
            if error and row in self._owners:
                self._fail(row, error)
        self._engine.add([row for row in outcomes if row in self._owners])

    def _fail(self, row: Row, error: RequestError) -> None:
        link, attempt = self._owners[row]
        self._forget(link, attempt)
        self._reject(link, attempt, error)

    def _reject(self, link: Link, attempt: int, error: RequestError) -> None:
        link.send(AttachRequest(reject=Reject(attempt=attempt, error=error.to_proto())))

    def _forget(self, link: Link, attempt: int) -> Row:
        row = link.rows.pop(attempt)
        del self._owners[row]
        self.unanswered.discard(row)
        self.telemetry.released(row)
        if row is self._suspect:
            self._suspect = None
        return row
