"""A Whisper in an engine of this process."""

import functools

import pytest
import transformers

from tests.support.engines import NATIVE, native_model
from tests.support.rows import answer, drain
from tests.support.transcribing import expected
from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.backends.ops import StepLimits
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.engine import Engine
from tokenloom_model.models.whisper.config import read_alignment
from tokenloom_model.models.whisper.runner import SpeechRunner
from tokenloom_model.scheduling.rows import Prefilled
from tokenloom_model.scheduling.scheduler import Scheduler


class Listener:
    def __init__(self, folder, backend=NATIVE[-1], threads=2, ops=None):
        self.card = read_card(folder)
        self.ops = ops or open_backend(backend, threads)
        self.model = native_model(folder, self.ops)
        self.alignment = read_alignment(folder, self.model.read_config(folder))

    def engine(self, blocks=1024, step_tokens=256, max_unused=None):
        scheduler = Scheduler(BlockPool(blocks, max_unused), step_tokens, 64)
        limits = StepLimits(step_tokens, 64, self.card.context_length)
        return Engine(scheduler, SpeechRunner(self.model, self.alignment, blocks, limits))

    def transcribe(self, windows, engine=None):
        """For each window, its choices and what was heard."""
        engine = engine or self.engine()
        rows = [window.row(self.card) for window in windows]
        events = drain(engine, *rows)
        assert engine.scheduler.blocks.available == engine.scheduler.blocks.size
        reports = [event for event in events if isinstance(event, Prefilled)]
        assert len(reports) == len(rows)
        heard = {report.row: report.heard for report in reports}
        return [(answer(events, row)[0][0], heard[row]) for row in rows]

    def check(self, model, windows):
        results = self.transcribe(windows)
        for window, (choices, heard) in zip(windows, results, strict=True):
            theirs = expected(model, self.card.speech, window)
            close = functools.partial(pytest.approx, abs=2e-3)
            assert [choice.token for choice in choices] == theirs.tokens
            assert [choice.logprob.value for choice in choices] == close(theirs.logprobs)
            assert heard.language_token == theirs.language_token
            assert heard.language_probability == close(theirs.language_probability)
            assert heard.no_speech_probability == pytest.approx(theirs.no_speech, rel=2e-3)
        return results


def published(name):
    folder = fetch(ModelSource.parse(name), weights=True)
    return Listener(folder), transformers.WhisperForConditionalGeneration.from_pretrained(folder)
