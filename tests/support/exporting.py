"""Exports models and starts them, in this process."""

import os
from unittest import mock

import numpy as np

from tests.support.rows import answer, drain, greedy, sampled, scored
from tests.support.transcribing import Window
from tokenloom.cli.reporting import Reporter
from tokenloom_model import startup
from tokenloom_model.exports.writing import write_export
from tokenloom_model.settings import WorkerSettings

PROMPT = [5, 9, 30, 7, 21, 3]


def export(folder, target, precision="auto"):
    write_export("tiny", folder, target, precision)
    return target


def signal_while_exporting(number):
    """Has this process sent the signal when half of the weights are written."""

    def progress(self, task, done, total):
        if task.startswith("Writing") and 2 * done > total:
            os.kill(os.getpid(), number)

    Reporter.progress = progress


def start(folder, precision="auto", adapters=None, **settings):
    settings = WorkerSettings(1, precision, **{"device": "cpu", "max_sequences": 4} | settings)
    with mock.patch.object(startup, "keep_freed_memory"):  # It would outlast the test.
        return startup.load("tiny", folder, settings, adapters=adapters)


def behaviour(model):
    """All that a caller can tell a model by, to the bit."""
    if model.card.speech:
        noise = np.random.default_rng(0).integers(-3000, 3000, 8000, dtype=np.int16)
        rows = [Window(noise, new_tokens=6).row(model.card)]
    else:
        rows = [greedy(PROMPT, 12), sampled(PROMPT, 12, temperature=1.0, seed=3), scored(PROMPT)]
    events = drain(model.engine, *rows)
    return model.fingerprint, model.precision, [answer(events, row) for row in rows]
