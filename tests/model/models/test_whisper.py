"""Whisper through the engine: equal to transformers, and the same bits whatever surrounds it."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.support.engines import NATIVE
from tests.support.exporting import start
from tests.support.listener import Listener, published
from tests.support.rows import drain
from tests.support.speech import WHISPER_BASE, WHISPER_TINY, passage, say, silence
from tests.support.tiny import edit_json
from tests.support.tiny_whisper import save_whisper
from tests.support.transcribing import Window
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom_model import startup
from tokenloom_model.settings import WorkerSettings


@pytest.mark.integration
def test_whisper_tiny_equals_transformers_in_a_mixed_batch_and_alone():
    listener, model = published(WHISPER_TINY)
    german = say("Das Wetter ist heute sehr schön und wir gehen spazieren.", "de")
    windows = [
        Window(passage(2, first=2), previous=tuple(range(300, 320)), beams=3, timestamps=True),
        Window(passage(7), "en", timestamps=True),
        Window(german, task="translate"),
        Window(silence(3), "en", beams=2),
    ]
    results = listener.check(model, windows)
    assert listener.transcribe(windows[:1]) == results[:1]
    languages = listener.card.speech.languages
    assert [heard.language_token for _, heard in results[::2]] == [languages["en"], languages["de"]]
    assert [heard.no_speech_probability > 0.6 for _, heard in results] == [False] * 3 + [True]


@pytest.mark.integration
def test_whisper_base_equals_transformers():
    listener, model = published(WHISPER_BASE)
    listener.check(model, [Window(passage(2, first=8), timestamps=True, beams=2)])


def mixed_windows():
    """The prompts' lengths put the start token on both sides of a block's edge."""
    short, long = passage(1), passage(5, first=3)
    return [
        Window(short, timestamps=True),
        Window(long, "de", "translate", beams=3, previous=tuple(range(20, 34))),
        Window(long, timestamps=True, beams=4, previous=tuple(range(20, 35))),
        Window(silence(1), "en", timestamps=True, previous=tuple(range(20, 34))),
        Window(short, new_tokens=5),
    ]


@pytest.fixture(scope="module")
def random_whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    return folder, save_whisper(folder)


@pytest.fixture(scope="module")
def alone(random_whisper, integration):
    listener = Listener(random_whisper[0], threads=1)
    return [listener.transcribe([window])[0] for window in mixed_windows()]


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["reference", NATIVE[-1]])
def test_128_mels_equal_transformers(random_whisper, backend):
    folder, model = random_whisper
    Listener(folder, backend, threads=1).check(model, mixed_windows())


@pytest.mark.integration
def test_an_english_only_model_with_its_own_head_equals_transformers(tmp_path):
    model = save_whisper(tmp_path, multilingual=False, num_mel_bins=80, tie_word_embeddings=False)
    # With timestamps the start token ends the prompt: here mid-block, and at either end of one.
    prompts = [(), tuple(range(20, 34)), tuple(range(20, 35))]
    windows = [Window(passage(1), timestamps=True, previous=each) for each in prompts]
    Listener(tmp_path).check(model, [*windows, Window(passage(1), beams=2)])


@pytest.mark.parametrize("backend", NATIVE)
def test_the_bits_are_the_same_on_every_build(random_whisper, alone, backend):
    count = 1 if backend == "cpu-portable" else None  # It is slow on x86.
    listener = Listener(random_whisper[0], backend, threads=3)
    assert listener.transcribe(mixed_windows()[:count]) == alone[:count]


@pytest.mark.parametrize("step_tokens", [7, 499, 4000])
def test_the_bits_are_the_same_however_the_encoder_is_cut_up_or_cached(
    random_whisper, alone, step_tokens
):
    listener = Listener(random_whisper[0])
    engine = listener.engine(step_tokens=step_tokens)
    assert listener.transcribe(mixed_windows(), engine) == alone
    listener.model.encoder.embed = None  # Every clip is in the cache by now.
    assert listener.transcribe(mixed_windows(), engine) == alone


@pytest.mark.parametrize("max_unused", [None, 0])
def test_the_bits_are_the_same_after_preemption(random_whisper, alone, max_unused):
    listener = Listener(random_whisper[0])
    engine = listener.engine(blocks=2 * 94 + 5, max_unused=max_unused)
    assert listener.transcribe(mixed_windows(), engine) == alone
    assert engine.scheduler.preemptions > 0


@pytest.mark.integration
def test_a_published_checkpoint_has_no_unknown_option(caplog):
    with caplog.at_level(logging.WARNING):
        Listener(fetch(ModelSource.parse(WHISPER_TINY), weights=True))
    assert "config.json" not in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"architectures": ["WhisperForAudioClassification"]},
        {"max_source_positions": 750},
        {"scale_embedding": True},
        {"quantization_config": {"bits": 4}},
    ],
)
def test_what_is_not_implemented_is_refused_before_the_weights_are_read(tmp_path, change):
    save_whisper(tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(FatalError, match=next(iter(change))):
        startup.check(tmp_path, WorkerSettings())


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        *({"sampling_rate": 8000}, {"n_fft": 512}, {"hop_length": 320}, {"chunk_length": 10}),
        *({"padding_value": 1.0}, {"padding_side": "left"}, {"dither": 1e-4}),
    ],
)
def test_another_spectrogram_is_refused_by_name(random_whisper, tmp_path, change, nested):
    folder = shutil.copytree(random_whisper[0], tmp_path / "model")
    path = folder / ("processor_config.json" if nested else "preprocessor_config.json")

    def check(settings):
        path.write_text(json.dumps({"feature_extractor": settings} if nested else settings))
        startup.check(folder, WorkerSettings())

    check(usual := transformers.WhisperFeatureExtractor(feature_size=128).to_dict())
    with pytest.raises(FatalError, match=f"^{path.name}: {next(iter(change))} is"):
        check(usual | change)


@pytest.mark.parametrize("samples", [0, 119, 120, 280, 16_001, 478_500, 478_680, 479_000, 480_000])
def test_skipping_the_paddings_convolutions_changes_no_bit(random_whisper, samples):
    encoder = Listener(random_whisper[0]).model.encoder
    noise = np.random.default_rng(0).integers(-9000, 9000, samples, np.int16).tobytes()
    assert torch.equal(encoder.embed(noise), encoder.embed(noise.ljust(960_000, b"\0")))


@pytest.mark.parametrize(
    ("idle", "settings", "kept"),
    [(1, {}, True), (6, {}, False), (6, {"prefix_cache_tokens": 8000}, True)],
)
def test_a_new_clip_takes_the_blocks_of_an_idle_one_rather_than_more_memory(
    random_whisper, idle, settings, kept
):
    model = start(random_whisper[0], kv_cache_tokens=8000, **settings)
    pool = model.engine.scheduler.blocks
    first, second = (Window(silence(each), new_tokens=1).row(model.card) for each in (1, 2))
    drain(model.engine, first)
    pool.now += idle
    drain(model.engine, second)
    assert {pool.find(key) is not None for key in first.clip.keys} == {kept}


def test_a_cache_too_small_for_one_window_is_refused_at_start(random_whisper):
    settings = WorkerSettings(threads=1, kv_cache_tokens=1500)
    with pytest.raises(FatalError, match="one window of speech takes 1568; raise --kv-cache"):
        startup.load("random", random_whisper[0], settings)
