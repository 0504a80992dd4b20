"""The tokenizer workers: calls to them, and what they tell the gateway about each model."""

import asyncio
import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from tokenloom.runtime.errors import RequestError, unavailable
from tokenloom.runtime.rpc import internal_channel
from tokenloom.runtime.trust import Trust
from tokenloom.v1 import tokenizer_pb2 as pb
from tokenloom.v1.tokenizer_pb2_grpc import TokenizerServiceStub
from tokenloom_gateway.dispatch.encoding import BatchingEncoder
from tokenloom_gateway.dispatch.vocabulary import Vocabulary

GENERATE, TRANSCRIBE = "generate", "transcribe"
_FIRST_TRY_SECONDS = 5.0  # A call that runs out of this gets twice as long on the next replica.
_BYTES_A_TRY = 512 << 10  # A request gets the first try's time once more for each of these.
_RETRY_SECONDS = 0.1
_FINAL_STRIKES = 3  # Restarts during one call, which may be what kills the worker.
_TRIES_FOR_A_HASH = 16  # In an upgrade, only some replicas have each tokenizer.
# A new replica refuses this gateway's ticket while Redis is down or has just been emptied.
_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNAUTHENTICATED)
_log = logging.getLogger(__name__)
_REFRESH_SECONDS = 2.0


class Replicas:
    """The workers hold no state, so a failed call is tried on another."""

    def __init__(self, addresses: str, trust: Trust):
        """`addresses` are separated by commas. A name stands for every address that it has."""
        self._trust = trust
        self._metadata = trust.metadata
        self._turn = 0
        self._refusals: set[str | None] = set()
        self._least_patience = 0.0
        self._restarts = 0
        self._present = asyncio.Event()
        self._connect(addresses)

    @property
    def restarting(self) -> bool:
        return not self._present.is_set()

    def await_restart(self) -> None:
        """Calls wait for `restarted`, and none goes to the port that the worker has left."""
        self._restarts += 1
        self._present.clear()

    async def restarted(self, address: str, notice_seconds: float) -> None:
        """`notice_seconds` is how long its supervisor may take to see that it hangs."""
        self._least_patience = notice_seconds
        if self.restarting:
            await self.close()
            self._connect(address)

    def _connect(self, addresses: str) -> None:
        self._addresses = addresses
        self._channels = [internal_channel(a.strip(), self._trust) for a in addresses.split(",")]
        self._stubs = [TokenizerServiceStub(channel) for channel in self._channels]
        self._failed_at: dict[int, float] = {}
        self._present.set()

    async def call(self, method: str, request: Message, patience: float) -> Any:
        """Tries each address once, then goes on for that many seconds. Raises RequestError."""
        await self._present.wait()
        patience, first = max(patience, self._least_patience), self._restarts
        end, tries, seen = time.monotonic() + patience, 0, first
        seconds = _FIRST_TRY_SECONDS * (1 + request.ByteSize() // _BYTES_A_TRY)
        while True:
            if self._restarts - first >= _FINAL_STRIKES:
                raise unavailable(f"{_FINAL_STRIKES} tokenizer workers died or hung on this call")
            if self._restarts > seen:
                await self._present.wait()
                end, seen = time.monotonic() + patience, self._restarts
            index, tries = self._choose(), tries + 1
            try:
                call = getattr(self._stubs[index], method)
                return await call(request, timeout=seconds, metadata=self._metadata)
            except grpc.aio.AioRpcError as error:
                self._log_once_if_refused(error)
                slow = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
                absent = error.code() is grpc.StatusCode.NOT_FOUND
                again = tries < _TRIES_FOR_A_HASH if absent else slow or error.code() in _PASSING
                late = self._restarts == seen and time.monotonic() > end
                if not again or (tries >= len(self._stubs) and late):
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

    def _log_once_if_refused(self, error: grpc.aio.AioRpcError) -> None:
        """Another replica may answer every call, and so hide the one that is set up wrongly."""
        refused = error.code() is grpc.StatusCode.UNAUTHENTICATED
        if refused and error.details() not in self._refusals:
            self._refusals.add(error.details())
            _log.warning("A tokenizer worker at %s refuses: %s", self._addresses, error.details())

    def _choose(self) -> int:
        """In turn among those that have not failed lately, or else the one that failed first."""
        lately = time.monotonic() - 6 * _FIRST_TRY_SECONDS
        self._failed_at = {index: at for index, at in self._failed_at.items() if at > lately}
        self._turn += 1
        if sound := [index for index in range(len(self._stubs)) if index not in self._failed_at]:
            return sound[self._turn % len(sound)]
        return min(self._failed_at, key=self._failed_at.__getitem__)


@dataclass(frozen=True)
class ModelTokenizer:
    hash: str
    encoder: BatchingEncoder
    vocabulary: Vocabulary
    context_length: int
    vocab_size: int
    start_token: int | None
    end_tokens: tuple[int, ...]
    speech: pb.SpeechControls | None
    pooling: pb.PoolingControls | None = None

    @property
    def task(self) -> str:
        return self.pooling.task if self.pooling else TRANSCRIBE if self.speech else GENERATE


class Tokenizers:
    def __init__(self, address: str, timeout: float, trust: Trust):
        self.address = address
        self.hash_by_model: dict[str, str] = {}
        self.model_by_adapter: dict[str, str] = {}
        self.listed = asyncio.Event()  # Set once the tokenizer worker has answered.
        self.replicas = Replicas(address, trust)
        self._call = partial(self.replicas.call, patience=timeout)
        self._loaded: dict[str, asyncio.Task[ModelTokenizer]] = {}

    async def get(self, tokenizer_hash: str) -> ModelTokenizer:
        loading = self._loading(tokenizer_hash)
        return loading.result() if loading.done() else await asyncio.shield(loading)

    def has(self, tokenizer_hash: str) -> bool:
        """If not, it is asked for meanwhile."""
        return self._loading(tokenizer_hash).done()

    async def keep_listed(self) -> None:
        """Follows the tokenizer worker's models, loading each before a request needs it."""
        reachable = True
        while True:
            try:
                listing = await self._call("ListTokenizers", pb.ListTokenizersRequest(), patience=0)
                for tokenizer_hash in listing.hash_by_model.values():
                    await self.get(tokenizer_hash)
            except RequestError as error:
                if reachable:
                    _log.info("Waiting: %s", error)
                reachable = False
            else:
                self.hash_by_model = dict(listing.hash_by_model)
                self.model_by_adapter = dict(listing.model_by_adapter)
                self.listed.set()
                reachable = True
            await asyncio.sleep(_REFRESH_SECONDS if reachable else _RETRY_SECONDS)

    def _loading(self, tokenizer_hash: str) -> asyncio.Task[ModelTokenizer]:
        task = self._loaded.get(tokenizer_hash)
        if not task or (task.done() and task.exception()):
            task = self._loaded[tokenizer_hash] = asyncio.create_task(self._load(tokenizer_hash))
        return task

    async def _load(self, tokenizer_hash: str) -> ModelTokenizer:
        async def encode(items: list[pb.EncodeItem]) -> pb.EncodeResponse:
            request = pb.EncodeRequest(tokenizer_hash=tokenizer_hash, items=items)
            response: pb.EncodeResponse = await self._call("Encode", request)
            return response

        request = pb.GetTokenizerRequest(tokenizer_hash=tokenizer_hash)
        found = await self._call("GetTokenizer", request)
        return ModelTokenizer(
            hash=tokenizer_hash,
            encoder=BatchingEncoder(encode),
            vocabulary=await asyncio.to_thread(Vocabulary, found.definition),
            context_length=found.context_length,
            vocab_size=found.vocab_size,
            start_token=found.start_token if found.HasField("start_token") else None,
            end_tokens=tuple(found.end_tokens),
            speech=found.speech if found.HasField("speech") else None,
            pooling=found.pooling if found.HasField("pooling") else None,
        )
