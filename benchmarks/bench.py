"""What the sections share. An engine starts when a section asks for it, and ends with it."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from tokenizers import Tokenizer

from benchmarks.comparison import Engine, Engines
from benchmarks.peers import roster
from benchmarks.peers.process import Peer
from benchmarks.service import Service
from benchmarks.sizes import Sizes
from benchmarks.workload import MODEL, Job, Prose
from tokenloom.runtime.hub import ModelSource, fetch

LONG_STREAMS = 32
_Started = TypeVar("_Started", bound=Engine)


@cache
def folder(model: str) -> Path:
    return fetch(ModelSource.parse(model), weights=True)


def prose(model: str = MODEL) -> Prose:
    """One for the whole run, so that no prompt comes twice."""
    return _prose_of(model)  # A cache would tell the default from the same model given.


@cache
def _prose_of(model: str) -> Prose:
    return Prose(Tokenizer.from_file(str(folder(model) / "tokenizer.json")))


@dataclass
class Bench:
    sizes: Sizes
    rounds: int
    long_rounds: int
    worker_flags: list[str]
    chosen_peers: list[str] | None  # None: each section's own choice.
    chart: Path | None
    whole_run: contextlib.ExitStack
    _section: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def run(self, section: Callable[["Bench"], None]) -> None:
        with self._section:
            section(self)

    @cached_property
    def service(self) -> Service:
        """GPT-2 with the default flags. Most sections need it, so it stays."""
        service = self.whole_run.enter_context(Service(MODEL, *self.worker_flags))
        service.launch()
        return self.warm(service)

    def serve(
        self, *flags: str, model: str = MODEL, workers: int = 1, prose_of: str | None = None
    ) -> Service:
        """Another service, with these worker flags. A GGUF file needs its source in `prose_of`."""
        return self.warm(self.serve_cold(*flags, model=model, workers=workers), prose_of or model)

    def serve_cold(self, *flags: str, model: str, workers: int = 1) -> Service:
        service = self._section.enter_context(Service(model, *self.worker_flags, *flags))
        service.launch(workers)
        return service

    def peer(self, model: str, name: str, *arguments: Any) -> Peer:
        return self.warm(self.peer_cold(name, *arguments), model)

    def peer_cold(self, name: str, *arguments: Any) -> Peer:
        return self._section.enter_context(Peer(name, *arguments))

    def peer_names(self, *usual: str, able: Iterable[str] = roster.GENERATORS) -> list[str]:
        """Of the peers `able` to run a section, those that were chosen or else the `usual` ones."""
        wanted = (usual or able) if self.chosen_peers is None else self.chosen_peers
        return [name for name in able if name in wanted]

    def peers(self, names: list[str], model: str = MODEL, precision: str = "float32") -> Engines:
        return {
            name: [
                self.warm(self._section.enter_context(setup), model)
                for setup in roster.start(name, folder(model), precision)
            ]
            for name in names
        }

    def warm(self, engine: _Started, model: str = MODEL) -> _Started:
        engine.timed("generate", Job([prose(model).take(self.sizes.prompt_tokens)] * 2, 4))
        return engine

    def job(self, streams: int, model: str = MODEL, **settings: Any) -> Job:
        prompts = [prose(model).take(self.sizes.prompt_tokens) for _ in range(streams)]
        return Job(prompts, self.sizes.new_tokens, **settings)

    def rounds_at(self, streams: int) -> int:
        return self.long_rounds if streams >= LONG_STREAMS else self.rounds
