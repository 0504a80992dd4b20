"""One try at running one row, as the gateway tracks it."""

import asyncio
import secrets
from collections import Counter
from dataclasses import dataclass, field

from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2, worker_pb2
from tokenloom_gateway.dispatch.registry import Worker


def new_id() -> int:
    return secrets.randbits(64)


class StrandedError(Exception):
    """No worker has the attempt's fingerprint, and none had claimed it.

    The request must be prepared anew, since the next worker may need another tokenizer.
    """


@dataclass(eq=False)
class Attempt:
    row: worker_pb2.Row
    prompt: list[int]
    fingerprint: str
    caller: str
    wake: asyncio.Event  # Set whenever a field below changes. A request's attempts share one.
    owner: Worker | None = None
    report: worker_pb2.PromptReport | None = None
    outputs: list[generation_pb2.Output] = field(default_factory=list)  # Not yet taken.
    received: Counter[int] = field(default_factory=Counter)  # Tokens so far, by output.
    complete: bool = False
    error: RequestError | StrandedError | None = None

    @classmethod
    def of(
        cls,
        row: worker_pb2.Row,
        prompt: list[int],
        fingerprint: str,
        caller: str,
        request: int,
        wake: asyncio.Event,
    ) -> "Attempt":
        row.attempt, row.request = new_id(), request
        return cls(row, prompt, fingerprint, caller, wake)

    @property
    def id(self) -> int:
        return self.row.attempt

    def record(self, update: worker_pb2.RowUpdate) -> bool:
        """False if the tokens do not follow those before them."""
        if update.HasField("prompt"):
            self.report = update.prompt
        elif update.position == self.received[update.output.index]:
            self.received[update.output.index] += len(update.output.token_ids)
            self.outputs.append(update.output)
        else:
            return False
        self.complete = update.last
        self.wake.set()
        return True

    def take_outputs(self) -> list[generation_pb2.Output]:
        taken, self.outputs = self.outputs, []
        return taken


async def news(*attempts: Attempt) -> None:
    """Waits for a change in any of one request's attempts, or raises the error of one."""
    for attempt in attempts:
        if attempt.error:
            raise attempt.error
    attempts[0].wake.clear()
    await attempts[0].wake.wait()
