"""Calls the tokenizer workers. They hold no state, so a failed call is tried on another."""

import asyncio
import time
from typing import Any

import grpc
from google.protobuf.message import Message

from tokenloom.runtime.errors import unavailable
from tokenloom.runtime.rpc import internal_channel
from tokenloom.runtime.trust import Trust
from tokenloom.v1.tokenizer_pb2_grpc import TokenizerServiceStub

_FIRST_TRY_SECONDS = 5.0  # A call that runs out of this gets twice as long on the next replica.
_RETRY_SECONDS = 0.1
_TRIES_FOR_A_HASH = 16  # In an upgrade, only some replicas have each tokenizer.
# A new replica refuses this gateway's ticket while Redis is down or has just been emptied.
_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNAUTHENTICATED)


class Replicas:
    def __init__(self, addresses: str, trust: Trust):
        """`addresses` are separated by commas. A name stands for every address that it has."""
        self._addresses = addresses
        self._metadata = trust.metadata
        self._channels = [internal_channel(each.strip(), trust) for each in addresses.split(",")]
        self._stubs = [TokenizerServiceStub(channel) for channel in self._channels]
        self._turn = 0
        self._failed_at: dict[int, float] = {}

    async def call(self, method: str, request: Message, patience: float) -> Any:
        """Tries each address once, then goes on for that many seconds. Raises RequestError."""
        end, seconds, tries = time.monotonic() + patience, _FIRST_TRY_SECONDS, 0
        while True:
            index, tries = self._choose(), tries + 1
            try:
                call = getattr(self._stubs[index], method)
                return await call(request, timeout=seconds, metadata=self._metadata)
            except grpc.aio.AioRpcError as error:
                slow = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
                absent = error.code() is grpc.StatusCode.NOT_FOUND
                again = tries < _TRIES_FOR_A_HASH if absent else slow or error.code() in _PASSING
                if not again or (tries >= len(self._stubs) and time.monotonic() > end):
                    raise unavailable(
                        f"the tokenizer worker at {self._addresses} cannot be used: "
                        f"{error.details()}"
                    ) from error
            if not absent:
                self._failed_at[index] = time.monotonic()
                seconds *= 2 if slow else 1
                await asyncio.sleep(0 if tries < len(self._stubs) else _RETRY_SECONDS)

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    def _choose(self) -> int:
        """In turn among those that have not failed lately, or else the one that failed first."""
        lately = time.monotonic() - 6 * _FIRST_TRY_SECONDS
        self._failed_at = {index: at for index, at in self._failed_at.items() if at > lately}
        self._turn += 1
        if sound := [index for index in range(len(self._stubs)) if index not in self._failed_at]:
            return sound[self._turn % len(sound)]
        return min(self._failed_at, key=self._failed_at.__getitem__)
