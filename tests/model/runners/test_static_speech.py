"""Whisper on the GPU's operations and runner, under Triton's interpreter."""

import numpy as np
import pytest

from tests.model.runners.test_speech import listen
from tests.support.interpreter import interpreted
from tests.support.listener import Listener
from tests.support.rows import answer, drain
from tests.support.tiny_whisper import save_whisper
from tests.support.transcribing import Window
from tokenloom_model.backends.cuda.runner.buffers import Mirror

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
NOISE = np.random.default_rng(0).integers(-3000, 3000, 8000, dtype=np.int16)
WINDOWS = [
    Window(NOISE, timestamps=True, new_tokens=4, align=True),
    Window(NOISE, "de", beams=2, new_tokens=3, align=True),
]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Its engine keeps the clip, which is most of the interpreter's work."""
    folder = tmp_path_factory.mktemp("whisper")
    model = save_whisper(folder, d_model=16, encoder_layers=1, decoder_layers=1)
    listener = Listener(folder, ops=interpreted())
    engine = listener.engine(step_tokens=1500)
    listener.engine = lambda: engine
    return folder, model, listener


def test_tokens_scores_and_languages_agree_with_transformers(whisper):
    _, model, listener = whisper
    listener.check(model, WINDOWS)


def test_token_times_agree_with_the_cpu(whisper):
    folder, _, listener = whisper
    assert listen(listener, WINDOWS) == listen(Listener(folder), WINDOWS)


def test_a_step_waits_once_for_all_rows_and_each_has_its_bits_alone(whisper, monkeypatch):
    def run(count):
        waits.clear()
        rows = [Window(NOISE, "de", timestamps=True, new_tokens=3).row(card) for _ in range(count)]
        events = drain(engine, *rows)
        return [answer(events, row) for row in rows], len(waits)

    card, engine, waits, download = whisper[2].card, whisper[2].engine(), [], Mirror.download
    monkeypatch.setattr(Mirror, "download", lambda *a: waits.append(a) or download(*a))
    (alone,), steps = run(1)
    assert run(3) == ([alone] * 3, steps)
    assert steps == 4
