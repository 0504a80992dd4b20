"""One try at running one row, as the gateway tracks it."""

import asyncio
import secrets
from dataclasses import dataclass, field

from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2, worker_pb2
from tokenloom_gateway.dispatch.registry import Worker


def new_attempt_id() -> int:
    return secrets.randbits(64)


class StrandedError(Exception):
    """The last worker with the attempt's fingerprint left before any had claimed it."""


@dataclass(eq=False)
class Attempt:
    row: worker_pb2.Row
    prompt: list[int]
    fingerprint: str
    caller: str
    wake: asyncio.Event  # Set whenever `outputs` or `error` changes.
    owner: Worker | None = None
    received: int = 0  # Tokens so far.
    outputs: list[generation_pb2.Output] = field(default_factory=list)  # Not yet read.
    error: RequestError | StrandedError | None = None

    @property
    def id(self) -> int:
        return self.row.attempt
