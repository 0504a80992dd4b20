"""Attempts as entries of the queue."""

from dataclasses import dataclass

from tokenloom.runtime.padding import pad_left
from tokenloom.v1.worker_pb2 import Batch
from tokenloom_gateway.dispatch.attempts import Attempt

BATCH_ROWS = 32
BATCH_TOKENS = 16_384  # Padding included. A longer prompt travels alone.
BATCH_BYTES = 2 << 20  # Of the rows, besides their prompts.


@dataclass(eq=False)
class Pushed:
    entry: bytes
    unclaimed: set[Attempt]
    popped: bool = False
    missed: bool = False  # The last audit found it overdue.


class Packer:
    """Gathers the attempts of one batch. The first always fits."""

    def __init__(self, rows: int = BATCH_ROWS, tokens: int = BATCH_TOKENS):
        self.attempts: list[Attempt] = []
        self._most_rows = rows
        self._most_tokens = tokens
        self._width = self._bytes = 0

    def add(self, attempt: Attempt) -> bool:
        """Returns whether it fitted."""
        rows = len(self.attempts) + 1
        width, size = max(self._width, len(attempt.prompt)), self._bytes + attempt.row.ByteSize()
        if self.attempts and (
            rows > self._most_rows or width * rows > self._most_tokens or size > BATCH_BYTES
        ):
            return False
        self.attempts.append(attempt)
        self._width, self._bytes = width, size
        return True

    def pack(self, gateway_address: str) -> Pushed:
        message = Batch(
            gateway=gateway_address,
            rows=[attempt.row for attempt in self.attempts],
            prompts=pad_left([attempt.prompt for attempt in self.attempts]),
        )
        return Pushed(message.SerializeToString(), set(self.attempts))
