"""A model under test: ours in this process or as a service, and its weights in transformers."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.report import Report
from benchmarks.gpu.scale import Scale
from tests.support.rows import answer, drain
from tokenloom import Client
from tokenloom.cli.children import Child, supervising
from tokenloom.runtime.checkpoint import read_card
from tokenloom_model.backends.ops import StepLimits
from tokenloom_model.cache.pool import BlockPool, blocks_for
from tokenloom_model.drafting import SmallModel, timed_engine
from tokenloom_model.engine import Engine
from tokenloom_model.loading import load_model, open_device_for
from tokenloom_model.scheduling.rows import Row
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.settings import WorkerSettings
from tokenloom_model.weights.adapters import Adapter

_chance = random.Random(0)


class Subject:
    def __init__(
        self,
        folder: Path,
        scale: Scale,
        cache_tokens: int,
        loras: Sequence[Path] = (),
        **settings: Any,
    ):
        self.folder, self.scale, self.card = folder, scale, read_card(folder)
        self.widened = folder / "widened" if (folder / "widened").exists() else folder
        sizes = {"step_tokens": scale.step_tokens, "max_sequences": max(*scale.rows, 8)}
        self.settings = WorkerSettings(**sizes | {"device": "cuda"} | settings)
        self.ops = open_device_for(folder, self.settings, 2)
        self.model = load_model(
            folder, self.ops, predicts=self.ops.speculates, adapters=[*map(Adapter, loras)]
        )
        self.limits = StepLimits(*self.settings.sizes()[:2], self.card.context_length)
        self.blocks = blocks_for(cache_tokens) * len(self.model.layout.groups)
        self.blocks += 3 * self.limits.sequences * self.model.layout.state_blocks
        self.runner = self.model.new_runner(self.blocks, self.limits)

    def engine(self, blocks: int = 0, step_tokens: int = 0, runner: Any = None) -> Engine:
        """With an empty prefix cache. Its limits may be tighter than the runner's."""
        pool, sizes = BlockPool(blocks or self.blocks), self.settings.sizes()
        scheduler = Scheduler(
            pool, step_tokens or sizes.step_tokens, sizes.max_sequences, layout=self.model.layout
        )
        return Engine(scheduler, runner or self.runner)

    def drafting_engine(self, **settings: Any) -> Engine:
        """As a worker with these settings has."""
        own, small = dataclasses.replace(self.settings, **settings), None
        if own.draft_model:
            small = SmallModel(Path(own.draft_model), self.ops, lambda done, total: None)
        return timed_engine(
            self.model, self.runner, BlockPool(self.blocks), self.limits, own, small
        )

    def prompt(self, length: int) -> list[int]:
        """A new one each time."""
        return [_chance.randrange(3, self.card.vocab_size) for _ in range(length)]

    def peer(self, kind: Any, dtype: torch.dtype | None = None) -> Any:
        model = kind.from_pretrained(self.widened, dtype=dtype or self.ops.dtype)
        return model.to(self.scale.device)

    def report_kernels(self, report: Report) -> None:
        if self.scale.device == "cuda":  # Only there does loading check them.
            report.kernels(self.ops)

    def report_parity(
        self,
        report: Report,
        ours: list[float],
        theirs: Callable[[torch.dtype], torch.Tensor],
        claim: str = "log-probabilities agree with transformers",
    ) -> None:
        """`theirs` gives the same tokens' log-probabilities by transformers, in a type."""
        expected = theirs(torch.float32)
        report.error_within(
            claim,
            (torch.tensor(ours) - expected).abs().max().item(),
            (theirs(self.ops.dtype) - expected).abs().max().item(),
        )

    @contextlib.contextmanager
    def served(self) -> Iterator[Client]:
        """With the default flags."""
        flags = f"--model=random={self.folder}", "--port=0", "--log-level=warning"
        with supervising(stop_seconds=10) as children:
            children.append(Child("the service", ["serve", *flags, *self.scale.flags]))
            with Client(children[0].ready.result(), retry_timeout=2) as client:
                yield client


def token_logprobs(peer: Any, tokens: Sequence[int]) -> torch.Tensor:
    """Those of each token after the first, by a model of transformers."""
    ids = torch.tensor(tokens, device=peer.device)
    logprobs = peer(ids[None, :-1]).logits[0].float().log_softmax(1)
    return logprobs.gather(1, ids[1:, None]).flatten().cpu()


def answers(engine: Engine, rows: list[Row]) -> list[Any]:
    events = drain(engine, *rows)
    return [answer(events, row) for row in rows]
