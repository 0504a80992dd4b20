"""The hand-off from gateways to model workers. It may lose entries: gateways hold the truth."""

from collections.abc import Mapping, Sequence
from typing import Protocol

SLOTS = 2**20


def list_name(fingerprint: str, bulk: bool) -> str:
    """What to push to and pop from. Bulk batches lie apart, so that no other waits behind them."""
    return f"{fingerprint}:bulk" if bulk else fingerprint


class QueueError(Exception):
    """The queue cannot be reached, or refused. What was asked may have happened all the same."""


class Producer(Protocol):
    """A gateway's side."""

    def introduce(self, secret: str | None, ticket_digest: str) -> None:
        """Sets what is advertised with the address, for model workers and tokenizer workers."""

    async def advertise(self, address: str, seconds: float) -> None:
        """Lists a gateway for workers to dial, for that long. Zero withdraws it."""

    async def push(self, fingerprint: str, batch: bytes) -> None: ...

    async def holds(self, fingerprint: str, batch: bytes) -> bool: ...

    async def remove(self, fingerprint: str, batch: bytes) -> None: ...

    async def update_slots(self, writes: Mapping[int, int], reads: Sequence[int]) -> list[int]:
        """Writes and then reads a table of 32-bit numbers that all gateways share. Unset is 0."""

    async def close(self) -> None: ...


class Consumer(Protocol):
    """A model worker's side."""

    async def gateways(self) -> set[str]: ...

    async def secret_of(self, address: str) -> str | None:
        """What that gateway's worker port asks for, if the gateway made it up."""

    async def pop(self, fingerprint: str, wait_seconds: float) -> bytes | None:
        """The oldest batch, or None after the wait, which is above zero and at most 2 s."""

    async def close(self) -> None: ...
