"""What the tokenizer worker offers. The gateway has no model files of its own."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.trust import Trust
from tokenloom.v1 import tokenizer_pb2 as pb
from tokenloom_gateway.text.detokenizer import Vocabulary
from tokenloom_gateway.text.encoding import BatchingEncoder
from tokenloom_gateway.text.replicas import Replicas

_REFRESH_SECONDS = 2.0
_RETRY_SECONDS = 0.1
_log = logging.getLogger(__name__)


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


class Tokenizers:
    def __init__(self, address: str, timeout: float, trust: Trust):
        self.address = address
        self.hash_by_model: dict[str, str] = {}
        self.listed = asyncio.Event()  # Set once the tokenizer worker has answered.
        self.replicas = Replicas(address, trust)
        self._call = partial(self.replicas.call, patience=timeout)
        self._loaded: dict[str, asyncio.Task[ModelTokenizer]] = {}

    async def get(self, tokenizer_hash: str) -> ModelTokenizer:
        return await asyncio.shield(self._loading(tokenizer_hash))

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
                self.listed.set()
                reachable = True
            await asyncio.sleep(_REFRESH_SECONDS if reachable else _RETRY_SECONDS)

    async def close(self) -> None:
        await self.replicas.close()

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

        found = await self._call(
            "GetTokenizer", pb.GetTokenizerRequest(tokenizer_hash=tokenizer_hash)
        )
        return ModelTokenizer(
            hash=tokenizer_hash,
            encoder=BatchingEncoder(encode),
            vocabulary=await asyncio.to_thread(Vocabulary, found.definition),
            context_length=found.context_length,
            vocab_size=found.vocab_size,
            start_token=found.start_token if found.HasField("start_token") else None,
            end_tokens=tuple(found.end_tokens),
            speech=found.speech if found.HasField("speech") else None,
        )
