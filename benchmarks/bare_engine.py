"""Tokenloom's engine in its caller's process, given token ids as the peers are."""

import gc
from pathlib import Path

import click

from benchmarks.workload import THREADS, Job
from tests.support.rows import drain, greedy
from tokenloom.cli import worker_flags
from tokenloom_model.settings import WorkerSettings
from tokenloom_model.startup import load


class BareEngine:
    def __init__(self, folder: Path, flags: list[str]):
        parser = click.command()(worker_flags.flags(lambda **values: WorkerSettings(**values)))
        settings = parser.main([f"--threads={THREADS}", *flags], standalone_mode=False)
        self._engine = load(folder.name, folder, settings).engine
        gc.freeze()  # As a worker does.

    def generate(self, job: Job) -> list[list[int]]:
        rows = [greedy(prompt.ids, job.new_tokens) for prompt in job.prompts]
        drain(self._engine, *rows)
        return [row.sequences[0].tokens[-job.new_tokens :] for row in rows]
