"""Runs rows many at a time and hands their answers back in order, in bounded memory."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import NamedTuple

import grpc

from tokenloom.cli.batch.rows import BadRowError, Row
from tokenloom.cli.batch.tasks import Fields, Task
from tokenloom.client.results import TokenloomError
from tokenloom.client.sync import Client

# How far later rows may run ahead of a slow one: as a multiple of the concurrency, and in input.
_ROWS_AHEAD = 8
_BYTES_AHEAD = 32 << 20
_ROW_FAULTS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.INTERNAL)
_WORKER_WAITS = 60  # Of a second each.


class Answer(NamedTuple):
    number: int
    row: Row
    fields: Fields
    tokens: int


class Job:
    def __init__(self, task: Task, client: Client, call: Fields, concurrency: int):
        self._task = task
        self._client = client
        self._call = call
        self._concurrency = concurrency

    def answers(self, rows: Iterable[tuple[int, Row, int]]) -> Generator[Answer, None, None]:
        """Raises any failure that is not the row's own, since another run would not repeat it."""
        pool = ThreadPoolExecutor(self._concurrency)
        ahead: deque[tuple[Future[Answer], int]] = deque()
        held = 0
        try:
            for number, row, size in rows:
                ahead.append((pool.submit(self._answer, number, row), size))
                held += size
                while len(ahead) >= _ROWS_AHEAD * self._concurrency or held > _BYTES_AHEAD:
                    oldest, freed = ahead.popleft()
                    held -= freed
                    yield oldest.result()
            while ahead:
                yield ahead.popleft()[0].result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Closing the client ends the rest.

    def _answer(self, number: int, row: Row) -> Answer:
        try:
            if row.problem:
                raise BadRowError(row.problem)
            return Answer(number, row, *self._run(number, row))
        except BadRowError as error:
            code, message = grpc.StatusCode.INVALID_ARGUMENT, str(error)
        except TokenloomError as error:
            if error.code not in _ROW_FAULTS or error.retry_after is not None:
                raise
            code, message = error.code, error.message.replace("texts[0]", "the text")
        return Answer(number, row, {"error": {"code": code.name, "message": message}}, 0)

    def _run(self, number: int, row: Row) -> tuple[Fields, int]:
        waits = 0
        while True:
            try:
                return self._task.run(self._client, self._call, number, row)
            except TokenloomError as error:
                # No worker has the job's fingerprint, as while the only one restarts.
                if error.code is not grpc.StatusCode.FAILED_PRECONDITION or waits == _WORKER_WAITS:
                    raise
            waits += 1
            time.sleep(1)


class Meter:
    """Rates are of this run alone, since rows from an earlier one took it no time."""

    def __init__(self, done: int, total: int, clock: Callable[[], float] = time.monotonic):
        self._done_before = self.done = done
        self._total = total
        self._tokens = 0
        self._clock = clock
        self._start = clock()

    def add(self, tokens: int) -> None:
        self.done += 1
        self._tokens += tokens

    @property
    def has_run(self) -> bool:
        return self.done > self._done_before

    @property
    def rate(self) -> str:
        return f"{self._tokens / max(self._clock() - self._start, 1e-9):,.0f} tokens/s"

    def describe(self) -> str:
        rows = f"{self.done:,}/{self._total:,} rows"
        if not self.has_run:
            return rows
        each = (self._clock() - self._start) / (self.done - self._done_before)
        left = timedelta(seconds=round(each * (self._total - self.done)))
        return f"{rows}, {self.rate}, {left} left"
