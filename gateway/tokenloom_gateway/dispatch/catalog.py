"""Which models this gateway serves, and which workers and tokenizer a request gets."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import AsyncIterator, Sequence, Set
from dataclasses import dataclass, field

import grpc

from tokenloom.runtime import errors
from tokenloom.runtime.errors import RequestError, invalid, overloaded, quoted, unavailable
from tokenloom.runtime.pooling_config import EMBED, RERANK
from tokenloom.v1.generation_pb2 import Model
from tokenloom.v1.worker_pb2 import SamplingDefaults
from tokenloom_gateway.admission.callers import CALLER_NAME
from tokenloom_gateway.admission.capacity import is_full
from tokenloom_gateway.admission.errors import bad_field
from tokenloom_gateway.dispatch import fingerprints
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.registry import Worker
from tokenloom_gateway.dispatch.tokenizers import GENERATE, TRANSCRIBE, ModelTokenizer, Tokenizers
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.telemetry import requests

_ATTACH_SECONDS = 2.0  # Workers find a new gateway within this.
_KINDS = {GENERATE: "a text", TRANSCRIBE: "a speech", EMBED: "an embedding", RERANK: "a reranking"}


@dataclass(frozen=True)
class Route:
    model: str
    tokenizer: ModelTokenizer
    fingerprint: str  # Empty while the model has no worker.
    sampling_defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    adapter: str = ""  # Set: the model is an adapter, and callers know it by this fingerprint.


class Catalog:
    def __init__(self, tokenizers: Tokenizers, dispatcher: Dispatcher, settings: GatewaySettings):
        self._tokenizers = tokenizers
        self._registry = dispatcher.registry
        self._settings = settings
        self._dispatcher = dispatcher
        self._waiting: Counter[str] = Counter()  # By caller.
        self.without_worker: Counter[str] = Counter()  # The requests that wait, by model.

    def names(self) -> list[str]:
        """Without the adapters."""
        return sorted({*self._tokenizers.hash_by_model, *self._registry.models()})

    def _adapters(self) -> dict[str, str]:
        every, models = self._tokenizers.model_by_adapter | self._registry.adapters(), self.names()
        return {name: base for name, base in sorted(every.items()) if name not in models}

    def _base_of(self, model: str) -> str:
        """The model itself, unless it is an adapter."""
        if model in self._tokenizers.hash_by_model or self._registry.of_model(model):
            return model
        workers = self._registry.of_adapter(model)
        return (
            workers[0].hello.model
            if workers
            else self._tokenizers.model_by_adapter.get(model, model)
        )

    def _workers(self, model: str) -> Sequence[Worker]:
        is_adapter = self._base_of(model) != model
        return self._registry.of_adapter(model) if is_adapter else self._registry.of_model(model)

    async def route(
        self, model: str, fingerprint: str, needs: Set[str], task: str = GENERATE
    ) -> Route:
        """Prefers workers with the tasks and features in `needs`. `task` is the kind of model."""
        route = await self.route_to_any(await self._resolve(model, task), fingerprint, needs)
        if (own := route.tokenizer.task) != task:
            can = f"cannot {task}" if own == GENERATE else f"can only {own}"
            raise invalid(f"{route.model} is {_KINDS[own]} model, and {can}")
        return route

    async def route_to_any(
        self, model: str, fingerprint: str = "", needs: Set[str] = frozenset()
    ) -> Route:
        model = requests.current().model = await self._resolve(model, GENERATE)
        fingerprint, defaults, _ = fingerprints.split(fingerprint)
        supervised = self._dispatcher.supervised.get(base := self._base_of(model))
        if fingerprint and supervised and (fingerprint == supervised or base != model):
            await self.wait_for_worker(model)  # It may be restarting.
        workers = self._workers(model)
        if fingerprint:
            every = workers
            wanted = str(fingerprints.Parts(fingerprint, defaults, ""))
            workers = [
                worker for worker in every if _named(worker, model, bool(defaults)) == wanted
            ]
            if not workers:
                live = sorted({_named(worker, model, bool(defaults)) for worker in every})
                raise errors.failed_precondition(
                    f"no worker of {model} has fingerprint {quoted(wanted)}; "
                    f"there are: {', '.join(live) or 'none'}"
                )
        if not workers:
            tokenizer_hash = self._tokenizers.hash_by_model[base]
            return Route(model, await self._tokenizers.get(tokenizer_hash), "")
        workers = [worker for worker in workers if needs <= worker.abilities] or workers
        if len(hashes := {worker.hello.tokenizer_hash for worker in workers}) > 1:
            # In an upgrade, a model worker may be up before any tokenizer worker of its revision.
            hashes = set(filter(self._tokenizers.has, hashes)) or hashes
            workers = [worker for worker in workers if worker.hello.tokenizer_hash in hashes]
        hello = random.choice(workers).hello  # Each fingerprint gets its workers' share.
        tokenizer = await self._tokenizers.get(hello.tokenizer_hash)
        return Route(
            model,
            tokenizer,
            hello.fingerprint,
            hello.sampling_defaults,
            hello.adapters.get(model, ""),
        )

    async def route_to_resume(
        self, model: str, fingerprint: str, needs: Set[str], task: str = GENERATE
    ) -> Route:
        """Waits for the worker too: it may be restarting, or this gateway may have just started."""
        model, wanted = await self._resolve(model, task), fingerprints.split(fingerprint).workers

        def workers() -> list[Worker]:
            return [each for each in self._workers(model) if _named(each, model, False) == wanted]

        if not workers():
            await self.wait_for_worker(model)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ATTACH_SECONDS):
                    while not workers():
                        await self._registry.changed.wait()
        for worker in workers():
            if not worker.hello.exact:
                raise errors.failed_precondition(
                    f"{model} runs on a back end ({worker.hello.backend}) that is not exact, so "
                    "a stream cannot be resumed; send the request anew"
                )
        return await self.route(model, fingerprint, needs, task)

    async def wait_for_worker(self, model: str) -> None:
        role, base = f"model worker for {model}", self._base_of(model)
        self.without_worker[base] += 1
        try:
            while not self._workers(model):
                try:
                    async with self._waiting_for(role):
                        while not self._workers(model):
                            await self._registry.changed.wait()
                except RequestError as error:
                    timed_out = error.code is grpc.StatusCode.UNAVAILABLE
                    if not (timed_out and self._dispatcher.can_rejoin(base)):
                        raise
        finally:
            self.without_worker[base] -= 1

    @contextlib.asynccontextmanager
    async def _waiting_for(self, role: str) -> AsyncIterator[None]:
        """Bounds how long a request waits for a missing role, and how many do."""
        caller, waiting = CALLER_NAME.get(), self._waiting.total()
        if is_full(waiting, lambda: self._waiting[caller], 1, self._settings.max_backlog):
            raise overloaded(f"there is no {role}, and {waiting} requests wait, which is the limit")
        self._waiting[caller] += 1
        try:
            async with asyncio.timeout(seconds := self._settings.queue_timeout):
                yield
        except TimeoutError:
            raise unavailable(f"no {role} has answered within {seconds:g} s") from None
        finally:
            self._waiting -= Counter([caller])

    async def models(self) -> list[Model]:
        entries = []
        for name, base in (dict.fromkeys(self.names(), "") | self._adapters()).items():
            groups: dict[str, list[Worker]] = {}
            for worker in self._workers(name):
                groups.setdefault(_named(worker, name, False), []).append(worker)
            listed = self._tokenizers.hash_by_model.get(base or name)
            hashes = {each: own[0].hello.tokenizer_hash for each, own in groups.items()}
            for fingerprint, its_hash in (hashes or ({"": listed} if listed else {})).items():
                entry = Model(name=name, base_model=base, fingerprint=fingerprint)
                # A stray worker's tokenizer may never come, and must not hold up the list.
                if known := its_hash if self._tokenizers.has(its_hash) else listed:
                    _describe_tokenizer(entry, await self._tokenizers.get(known))
                if groups:
                    _describe_workers(entry, groups[fingerprint])
                entries.append(entry)
        return entries

    async def _resolve(self, model: str, task: str) -> str:
        if not self._tokenizers.listed.is_set():
            async with self._waiting_for(f"tokenizer worker at {self._tokenizers.address}"):
                await self._tokenizers.listed.wait()
        if not model:
            return await self._default(task)
        if self._base_of(model) in self._tokenizers.hash_by_model or self._workers(model):
            return model
        names = [*self.names(), *self._adapters()]
        raise RequestError(
            grpc.StatusCode.NOT_FOUND,
            f"model {quoted(model)} is not served; this gateway has: {', '.join(names)}",
        )

    async def _default(self, task: str) -> str:
        # By the tokenizer worker's list, so that a stray worker does not take the default away.
        listed = self._tokenizers.hash_by_model
        names = [
            name
            for name in sorted(listed)
            if (await self._tokenizers.get(listed[name])).task == task
        ]
        if not names and len(listed) > 1:
            served = ", ".join(sorted(listed))
            raise bad_field("model", f"is empty, and none of the models here can {task}: {served}")
        if len(names := names or sorted(listed)) != 1:
            raise bad_field(
                "model", f"is empty, but this gateway serves several: {', '.join(names)}"
            )
        return names[0]


def _named(worker: Worker, model: str, with_defaults: bool) -> str:
    defaults = fingerprints.of_defaults(worker.hello.sampling_defaults) if with_defaults else ""
    own = worker.hello.adapters.get(model, worker.hello.fingerprint)
    return str(fingerprints.Parts(own, defaults, ""))


def _describe_tokenizer(entry: Model, tokenizer: ModelTokenizer) -> None:
    entry.context_length, entry.speech = tokenizer.context_length, tokenizer.speech is not None
    entry.task = tokenizer.task
    if tokenizer.pooling and tokenizer.task == EMBED:
        entry.dimensions = tokenizer.pooling.dimensions


def _describe_workers(entry: Model, workers: list[Worker]) -> None:
    hello = workers[0].hello
    entry.context_length, entry.speech = hello.context_length, hello.speech
    entry.workers, entry.precision, entry.exact = len(workers), hello.precision, hello.exact
    entry.backend = ",".join(sorted({worker.hello.backend for worker in workers}))
    entry.defaults = fingerprints.of_defaults(hello.sampling_defaults)
