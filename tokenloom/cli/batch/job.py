"""Runs rows many at a time and hands their answers back in order, in bounded memory."""

import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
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
