"""Which models this gateway serves, and which workers and tokenizer a request gets."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import AsyncIterator, Set
from dataclasses import dataclass, field

import grpc

from tokenloom.runtime import errors
from tokenloom.runtime.errors import RequestError, invalid, overloaded, quoted, unavailable
from tokenloom.v1.generation_pb2 import Model
from tokenloom.v1.worker_pb2 import SamplingDefaults
from tokenloom_gateway.admission.callers import CALLER_NAME
from tokenloom_gateway.admission.capacity import is_full
from tokenloom_gateway.admission.errors import bad_field
from tokenloom_gateway.dispatch import fingerprints
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.registry import Worker
from tokenloom_gateway.dispatch.tokenizers import ModelTokenizer, Tokenizers
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.telemetry import requests

_ATTACH_SECONDS = 2.0  # Workers find a new gateway within this.


@dataclass(frozen=True)
class Route:
    model: str
    tokenizer: ModelTokenizer
    fingerprint: str  # Empty while the model has no worker.
    sampling_defaults: SamplingDefaults = field(default_factory=SamplingDefaults)


class Catalog:
    def __init__(self, tokenizers: Tokenizers, dispatcher: Dispatcher, settings: GatewaySettings):
        self._tokenizers = tokenizers
        self._registry = dispatcher.registry
        self._settings = settings
        self._dispatcher = dispatcher
        self._waiting: Counter[str] = Counter()  # By caller.
        self.without_worker: Counter[str] = Counter()  # The requests that wait, by model.

    def names(self) -> list[str]:
        return sorted({*self._tokenizers.hash_by_model, *self._registry.models()})

    async def route(
        self, model: str, fingerprint: str, needs: Set[str], speech: bool = False
    ) -> Route:
        """Prefers workers with the tasks and features in `needs`. `speech` is the kind of model."""
        route = await self.route_to_any(await self._resolve(model, speech), fingerprint, needs)
        if speech and route.tokenizer.speech is None:
            raise invalid(f"{route.model} is a text model, and cannot transcribe")
        if not speech and route.tokenizer.speech is not None:
            raise invalid(f"{route.model} is a speech model, and can only transcribe")
        return route

    async def route_to_any(
        self, model: str, fingerprint: str = "", needs: Set[str] = frozenset()
    ) -> Route:
        model = requests.current().model = await self._resolve(model, speech=False)
        fingerprint, defaults, _ = fingerprints.split(fingerprint)
        if fingerprint == self._dispatcher.supervised.get(model):
            await self.wait_for_worker(model)  # It may be restarting.
        workers = self._registry.of_model(model)
        if fingerprint:
            every = workers
            wanted = str(fingerprints.Parts(fingerprint, defaults, ""))
            workers = [worker for worker in every if _named(worker, bool(defaults)) == wanted]
            if not workers:
                live = sorted({_named(worker, bool(defaults)) for worker in every})
                raise errors.failed_precondition(
                    f"no worker of {model} has fingerprint {quoted(wanted)}; "
                    f"there are: {', '.join(live) or 'none'}"
                )
        if not workers:
            tokenizer_hash = self._tokenizers.hash_by_model[model]
            return Route(model, await self._tokenizers.get(tokenizer_hash), "")
        workers = [worker for worker in workers if needs <= worker.abilities] or workers
        if len(hashes := {worker.hello.tokenizer_hash for worker in workers}) > 1:
            # In an upgrade, a model worker may be up before any tokenizer worker of its revision.
            hashes = set(filter(self._tokenizers.has, hashes)) or hashes
            workers = [worker for worker in workers if worker.hello.tokenizer_hash in hashes]
        hello = random.choice(workers).hello  # Each fingerprint gets its workers' share.
        tokenizer = await self._tokenizers.get(hello.tokenizer_hash)
        return Route(model, tokenizer, hello.fingerprint, hello.sampling_defaults)

    async def route_to_resume(
        self, model: str, fingerprint: str, needs: Set[str], speech: bool = False
    ) -> Route:
        """Waits for the worker too: it may be restarting, or this gateway may have just started."""
        model, workers = await self._resolve(model, speech), fingerprints.split(fingerprint).workers
        if not self._registry.of_fingerprint(workers):
            await self.wait_for_worker(model)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ATTACH_SECONDS):
                    while not self._registry.of_fingerprint(workers):
                        await self._registry.changed.wait()
        for worker in self._registry.of_fingerprint(workers):
            if not worker.hello.exact:
                raise errors.failed_precondition(
                    f"{model} runs on a back end ({worker.hello.backend}) that is not exact, so "
                    "a stream cannot be resumed; send the request anew"
                )
        return await self.route(model, fingerprint, needs, speech)

    async def wait_for_worker(self, model: str) -> None:
        role = f"model worker for {model}"
        self.without_worker[model] += 1
        try:
            while not self._registry.of_model(model):
                try:
                    async with self._waiting_for(role):
                        while not self._registry.of_model(model):
                            await self._registry.changed.wait()
                except RequestError as error:
                    timed_out = error.code is grpc.StatusCode.UNAVAILABLE
                    if not (timed_out and self._dispatcher.can_rejoin(model)):
                        raise
        finally:
            self.without_worker[model] -= 1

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
        for name in self.names():
            groups: dict[str, list[Worker]] = {}
            for worker in self._registry.of_model(name):
                groups.setdefault(worker.hello.fingerprint, []).append(worker)
            entries += [_entry(workers) for workers in groups.values()]
            if not groups and name in self._tokenizers.hash_by_model:
                tokenizer = await self._tokenizers.get(self._tokenizers.hash_by_model[name])
                context, speech = tokenizer.context_length, tokenizer.speech is not None
                entries.append(Model(name=name, context_length=context, speech=speech))
        return entries

    async def _resolve(self, model: str, speech: bool) -> str:
        if not self._tokenizers.listed.is_set():
            async with self._waiting_for(f"tokenizer worker at {self._tokenizers.address}"):
                await self._tokenizers.listed.wait()
        names = self.names()
        if model in names:
            return model
        if not model:
            return await self._default(speech)
        raise RequestError(
            grpc.StatusCode.NOT_FOUND,
            f"model {quoted(model)} is not served; this gateway has: {', '.join(names)}",
        )

    async def _default(self, speech: bool) -> str:
        # By the tokenizer worker's list, so that a stray worker does not take the default away.
        listed = self._tokenizers.hash_by_model
        names = [
            name
            for name in sorted(listed)
            if ((await self._tokenizers.get(listed[name])).speech is not None) == speech
        ] or sorted(listed)
        if len(names) != 1:
            raise bad_field(
                "model", f"is empty, but this gateway serves several: {', '.join(names)}"
            )
        return names[0]


def _named(worker: Worker, with_defaults: bool) -> str:
    defaults = fingerprints.of_defaults(worker.hello.sampling_defaults) if with_defaults else ""
    return str(fingerprints.Parts(worker.hello.fingerprint, defaults, ""))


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
        speech=hello.speech,
        defaults=fingerprints.of_defaults(hello.sampling_defaults),
    )
