"""Tokenloom's engine in its caller's process, given token ids as the peers are."""

from pathlib import Path

import click
import numpy as np

from benchmarks.workload import THREADS, Job
from tests.support.rows import drain, greedy
from tokenloom.cli import worker_flags
from tokenloom.runtime.resources import tune_garbage_collector
from tokenloom_model.cache.pool import blocks_for
from tokenloom_model.calibration import round_weights
from tokenloom_model.loading import family_of, open_device_for, open_weights
from tokenloom_model.runners.chunks import flatten
from tokenloom_model.scheduling.plan import Chunk
from tokenloom_model.settings import WorkerSettings
from tokenloom_model.startup import load
from tokenloom_model.weights.base import Scope


class BareEngine:
    def __init__(self, folder: Path, flags: list[str]):
        parser = click.command()(worker_flags.flags(lambda **values: WorkerSettings(**values)))
        settings = parser.main([f"--threads={THREADS}", *flags], standalone_mode=False)
        self._engine = load(folder.name, folder, settings).engine
        tune_garbage_collector()  # As a worker does.

    def generate(self, job: Job) -> list[list[int]]:
        rows = [greedy(prompt.ids, job.new_tokens) for prompt in job.prompts]
        drain(self._engine, *rows)
        return [row.sequences[0].tokens[-job.new_tokens :] for row in rows]


class BareModel:
    """The model alone, for its logits."""

    def __init__(self, folder: Path, precision: str):
        ops = open_device_for(folder, WorkerSettings(precision=precision, device="cpu"), THREADS)
        family, self._weights = family_of(folder), open_weights(folder, ops, lambda *_: None)
        self._model = family(family.read_config(folder), Scope(self._weights, ops))
        round_weights(self._model, folder)

    def weight_bytes(self, _: None) -> int:
        return self._model.ops.weight_bytes(self._weights.values)

    def logits(self, ids: list[int]) -> np.ndarray:
        model, blocks = self._model, list(range(blocks_for(len(ids))))
        batch = flatten([Chunk(ids, 0, len(ids), blocks, None)])
        return model.logits(model.forward(batch, model.new_cache(len(blocks)))).numpy()
