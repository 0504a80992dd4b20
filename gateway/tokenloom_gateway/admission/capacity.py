"""Refuses rows before they are queued: too many, too large, or too late for their deadline."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar

import grpc

from tokenloom.runtime.errors import RequestError, invalid, overloaded
from tokenloom.v1.worker_pb2 import Hello, Row

_LEAST_ROWS = 32  # With fewer ahead, or finished, an estimate is mostly noise.
_MARGIN = 1.25
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


def is_full(waiting: int, own: Callable[[], int], rows: int, room: int) -> bool:
    """`own` counts the rows that wait and are like these: of one caller, priority and size.

    A reserve as large as the room lies beyond it, for those that did not fill it. Nobody may hold
    more rows than half of what is left of that, so some is left for the next.
    """
    return waiting > 0 and waiting + rows > room and 2 * (own() + rows) > 2 * room - waiting


def check_backlog(waiting: int, own: Callable[[], int], rows: int, bulk: bool, limit: int) -> None:
    if rows > limit:
        problem = f"this request has {rows} rows, and no more than {limit} may wait for a worker"
        raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
    room = limit // 2 if bulk else limit  # Bulk work must not have interactive work refused.
    if is_full(waiting, own, rows, room):
        raise overloaded(
            f"{waiting} rows wait for a worker, this request adds {rows} and the limit is "
            f"{room}{' for bulk work' if bulk else ''}; try again later"
        )


def check_fits(row: Row, prompt_tokens: int, worker: Hello) -> None:
    beams = row.beams.width or 1
    if beams > worker.max_sequences:
        raise invalid(
            f"num_beams is {beams} and a worker runs at most {worker.max_sequences} sequences; "
            "lower it"
        )
    # Beams share the prompt's whole blocks, and may each need their own for the rest.
    shared = prompt_tokens // worker.block_tokens
    each = -(-(prompt_tokens + row.max_new_tokens) // worker.block_tokens)
    needed = (shared + beams * (each - shared)) * worker.block_tokens
    if needed > worker.cache_tokens:
        what = f"an input of {prompt_tokens} tokens"
        what += f" with max_new_tokens {row.max_new_tokens}" if row.max_new_tokens else ""
        what += f" and num_beams {beams}" if beams > 1 else ""
        raise invalid(
            f"{what} can need {needed} tokens of KV cache, and a worker has only "
            f"{worker.cache_tokens}; ask for less, or raise its --kv-cache-tokens"
        )


def allow(seconds: float | None) -> None:
    """Says how long the caller will wait for what this task, and any that it starts, submits."""
    if seconds is not None:
        _deadline.set(min(_deadline.get(), time.monotonic() + seconds))


class Pace:
    """How fast a line's rows have been finished since it was last empty.

    Claims would flatter it, since an idle worker takes many rows at once.
    """

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=1024)  # When it filled, and then each finish.

    def filled(self) -> None:
        if not self._times:
            self._times.append(time.monotonic())

    def emptied(self) -> None:
        self._times.clear()

    def finished(self) -> None:
        if self._times:
            self._times.append(time.monotonic())

    def check(self, ahead: int, running: int) -> None:
        """A row waits for those ahead, then runs for as long as the running take to turn over."""
        if min(ahead, finished := len(self._times) - 1) < _LEAST_ROWS:
            return
        now = time.monotonic()
        needed, left = (ahead + running) * (now - self._times[0]) / finished, _deadline.get() - now
        if needed * _MARGIN > left:
            raise overloaded(
                f"with {ahead} rows ahead this request would take about {needed:.1f} s, and its "
                f"deadline is in {max(left, 0):.1f} s; try again later"
            )
