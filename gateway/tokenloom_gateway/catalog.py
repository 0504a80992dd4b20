"""Which models this gateway serves, and which workers and tokenizer a request gets."""

import asyncio
import random
from dataclasses import dataclass

import grpc

from tokenloom.runtime.errors import RequestError, invalid, quoted, unavailable
from tokenloom.v1.generation_pb2 import Model
from tokenloom_gateway.dispatch.registry import Registry, Worker
from tokenloom_gateway.text.directory import ModelTokenizer, Tokenizers


@dataclass(frozen=True)
class Route:
    model: str
    tokenizer: ModelTokenizer
    fingerprint: str  # Empty while the model has no worker.


class Catalog:
    def __init__(self, tokenizers: Tokenizers, registry: Registry, timeout: float):
        self._tokenizers = tokenizers
        self._registry = registry
        self._timeout = timeout

    def _names(self) -> list[str]:
        return sorted({*self._tokenizers.hash_by_model, *(w.hello.model for w in self._registry)})

    async def route(self, model: str, fingerprint: str = "") -> Route:
        model = await self._resolve(model)
        workers = self._registry.of_model(model)
        if fingerprint:
            live = sorted({worker.hello.fingerprint for worker in workers})
            workers = [worker for worker in workers if worker.hello.fingerprint == fingerprint]
            if not workers:
                raise RequestError(
                    grpc.StatusCode.FAILED_PRECONDITION,
                    f"no worker of {model} has fingerprint {quoted(fingerprint)}; "
                    f"there are: {', '.join(live) or 'none'}",
                )
        if not workers:
            tokenizer_hash = self._tokenizers.hash_by_model[model]
            return Route(model, await self._tokenizers.get(tokenizer_hash), "")
        hello = random.choice(workers).hello  # Each fingerprint gets its workers' share.
        return Route(model, await self._tokenizers.get(hello.tokenizer_hash), hello.fingerprint)

    async def wait_for_worker(self, model: str) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                while not self._registry.of_model(model):
                    await self._registry.changed.wait()
        except TimeoutError:
            raise unavailable(
                f"no model worker for {model} has connected within {self._timeout:g} s"
            ) from None

    async def models(self) -> list[Model]:
        entries = []
        for name in self._names():
            groups: dict[str, list[Worker]] = {}
            for worker in self._registry.of_model(name):
                groups.setdefault(worker.hello.fingerprint, []).append(worker)
            entries += [_entry(workers) for workers in groups.values()]
            if not groups and name in self._tokenizers.hash_by_model:
                tokenizer = await self._tokenizers.get(self._tokenizers.hash_by_model[name])
                entries.append(Model(name=name, context_length=tokenizer.context_length))
        return entries

    async def _resolve(self, model: str) -> str:
        if not self._tokenizers.listed.is_set():
            try:
                await asyncio.wait_for(self._tokenizers.listed.wait(), self._timeout)
            except TimeoutError:
                raise unavailable(
                    f"the tokenizer worker at {self._tokenizers.address} has not answered"
                ) from None
        names = self._names()
        if model in names or (not model and len(names) == 1):
            return model or names[0]
        if not model:
            raise invalid(f"model is empty, but this gateway serves several: {', '.join(names)}")
        raise RequestError(
            grpc.StatusCode.NOT_FOUND,
            f"model {quoted(model)} is not served; this gateway has: {', '.join(names)}",
        )


def _entry(workers: list[Worker]) -> Model:
    hello = workers[0].hello
    return Model(
        name=hello.model,
        context_length=hello.context_length,
        workers=len(workers),
        backend=",".join(sorted({worker.hello.backend for worker in workers})),
        precision=hello.precision,
        exact=hello.exact,
        fingerprint=hello.fingerprint,
    )
