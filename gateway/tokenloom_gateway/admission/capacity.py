"""Refuses rows before they are queued: too many, too large, or too late for their deadline."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar

import grpc

from tokenloom.runtime.errors import RequestError, overloaded
from tokenloom.v1.worker_pb2 import Hello, Row
from tokenloom_gateway.admission.errors import FieldError, bad_field

_LEAST_ROWS = 32  # With fewer ahead, or finished, an estimate is mostly noise.
_MARGIN = 1.25
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


def is_full(waiting: int, own: Callable[[], int], rows: int, room: int) -> bool:
    """`own` counts the waiting rows with the same caller, priority and size of request.

    Beyond `room` is a reserve of the same size, for callers that did not fill it. Each may use
    half of what is left of the reserve, so that some remains for the next.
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
        most = f"a worker runs at most {worker.max_sequences} sequences"
        raise bad_field("num_beams", f"is {beams} and {most}; lower it")
    beams = 1 if worker.frees_blocks else beams
    # Beams share the prompt's whole blocks, and may each need their own for the rest.
    shared = prompt_tokens // worker.block_tokens
    each = -(-(prompt_tokens + row.max_new_tokens) // worker.block_tokens)
    needed = (shared + beams * (each - shared)) * worker.block_tokens
    if needed > worker.cache_tokens:
        what = f"an input of {prompt_tokens} tokens"
        what += f" with {{field}} {row.max_new_tokens}" if row.max_new_tokens else ""
        what += f" and num_beams {beams}" if beams > 1 else ""
        raise FieldError(
            "max_new_tokens",
            f"{what} can need {needed} tokens of KV cache, and a worker has only "
            f"{worker.cache_tokens}; ask for less, or raise its --kv-cache-tokens",
        )


def set_deadline(seconds: float | None) -> None:
    """Says how long the caller will wait for what this task, and any that it starts, submits."""
    if seconds is not None:
        _deadline.set(min(_deadline.get(), time.monotonic() + seconds))


class Throughput:
    """How fast a backlog's rows have finished since it was last empty.

    It counts finished rows because claims come in bursts and would overstate it.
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

    @property
    def known(self) -> bool:
        return len(self._times) > _LEAST_ROWS

    def check(self, ahead: int, running: int) -> None:
        """Refuses a row that would finish too late, after the rows ahead and those running.

        Under overload such rows would each start just before their deadline, and none would finish.
        """
        if min(ahead, finished := len(self._times) - 1) < _LEAST_ROWS:
            return
        now = time.monotonic()
        needed, left = (ahead + running) * (now - self._times[0]) / finished, _deadline.get() - now
        if needed * _MARGIN > left:
            raise overloaded(
                f"with {ahead} rows ahead this request would take about {needed:.1f} s, and its "
                f"deadline is in {max(left, 0):.1f} s; try again later"
            )
