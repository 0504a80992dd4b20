"""Token times, the survey of languages and sampling: as in transformers, with the same bits."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from tests.support.engines import NATIVE
from tests.support.exporting import export, start
from tests.support.listener import Listener, published
from tests.support.rows import drain, updates
from tests.support.speech import RATE, WHISPER_TINY, passage, say
from tests.support.tiny import edit_json
from tests.support.tiny_whisper import save_whisper
from tests.support.transcribing import Window, expected_ends, features
from tokenloom.runtime.manifest import EXPORT_PRECISIONS
from tokenloom_model.models.whisper.aligner import first_columns
from tokenloom_model.models.whisper.config import AlignmentSpec, read_alignment
from tokenloom_model.models.whisper.model import Whisper
from tokenloom_model.scheduling.queries import SamplingParams
from tokenloom_model.scheduling.rows import Prefilled

HEADS = [[2, 1], [0, 0], [1, 1]]


def listen(listener, windows, engine=None):
    """For each window, its tokens, their ends and its stretches."""
    engine = engine or listener.engine()
    rows = [window.row(listener.card) for window in windows]
    events = drain(engine, *rows)
    assert engine.scheduler.blocks.available == engine.scheduler.blocks.size
    results = []
    for row in rows:
        own = [event for event in events if event.row is row]
        assert isinstance(own[0], Prefilled)
        assert not any(update.finish or update.token_ends for update in own[1:-1])
        assert own[-1].finish
        tokens = [choice.token for update in updates(own) for choice in update.choices]
        results.append((tokens, list(own[-1].token_ends), own[0].heard.stretches))
    return results


@pytest.fixture(scope="module")
def tiny(integration):
    return published(WHISPER_TINY)


@pytest.fixture(scope="module")
def random_whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    model = save_whisper(folder, median_filter_width=5)
    edit_json(folder / "generation_config.json", alignment_heads=HEADS)
    model.generation_config.alignment_heads = HEADS
    return folder, model


def mixed_windows():
    short, long = passage(1), passage(3, first=3)
    windows = [
        Window(short, timestamps=True),
        Window(long, "de", beams=3, previous=tuple(range(20, 34))),
        Window(long, timestamps=True, beams=2),
        Window(short[:961], "en", new_tokens=9),
        Window(short[:100], "en", new_tokens=4),
        Window(short, new_tokens=1),
        Window(short, new_tokens=2),
        Window(long, timestamps=True, draw=SamplingParams(0.8, seed=5)),
    ]
    return [replace(window, align=True, survey=True) for window in windows]


@pytest.fixture(scope="module")
def alone(random_whisper, integration):
    listener = Listener(random_whisper[0], threads=1)
    return [listen(listener, [window])[0] for window in mixed_windows()]


def test_whisper_tinys_token_times_are_those_of_transformers(tiny):
    listener, model = tiny
    windows = [
        Window(passage(4), "en", timestamps=True, align=True),
        Window(passage(2, first=5), beams=2, previous=tuple(range(300, 320)), align=True),
    ]
    for window, (tokens, ends, _) in zip(windows, listen(listener, windows), strict=True):
        assert (tokens, ends) == expected_ends(model, listener.card.speech, window)
        assert ends[-1] > len(window.samples) / 320 - 50


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:std.*degrees of freedom")
@pytest.mark.parametrize("backend", ["reference", NATIVE[-1]])
def test_a_random_models_token_times_are_those_of_transformers(random_whisper, backend):
    folder, model = random_whisper
    listener, windows = Listener(folder, backend, threads=1), mixed_windows()[:-1]
    for window, (tokens, ends, _) in zip(windows, listen(listener, windows), strict=True):
        theirs, their_ends = expected_ends(model, listener.card.speech, window)
        # For a clip with no whole position, transformers says -1.
        assert (tokens, ends) == (theirs, [max(end, 0) for end in their_ends])


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (30, 7), (25, 140)])
def test_the_path_is_that_of_transformers(shape):
    match = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    rows, columns = _dynamic_time_warping(-match)
    assert first_columns(match) == columns[np.diff(rows, prepend=-1) > 0].tolist()


@pytest.mark.integration
def test_asking_for_times_and_languages_changes_no_token_or_number(random_whisper):
    listener = Listener(random_whisper[0])
    plain = [replace(window, align=False, survey=False) for window in mixed_windows()]
    asked = listener.transcribe(mixed_windows())
    assert [(each, replace(heard, stretches=())) for each, heard in asked] == listener.transcribe(
        plain
    )
    assert listen(listener, plain[1:2])[0][1:] == ([], ())


@pytest.mark.parametrize("backend", NATIVE)
def test_times_and_stretches_have_the_same_bits_on_every_build(random_whisper, alone, backend):
    part = slice(-1, None) if backend == "cpu-portable" else slice(None)  # It is slow on x86.
    listener = Listener(random_whisper[0], backend, threads=3)
    assert listen(listener, mixed_windows()[part]) == alone[part]


@pytest.mark.parametrize("step_tokens", [7, 4000])
def test_times_come_from_blocks_that_a_row_without_them_cached(random_whisper, alone, step_tokens):
    listener = Listener(random_whisper[0])
    engine = listener.engine(step_tokens=step_tokens)
    listen(listener, [replace(window, align=False) for window in mixed_windows()], engine)
    assert listen(listener, mixed_windows(), engine) == alone


@pytest.mark.parametrize("max_unused", [None, 0])
def test_times_and_stretches_are_the_same_after_preemption(random_whisper, alone, max_unused):
    listener = Listener(random_whisper[0])
    engine = listener.engine(blocks=2 * 94 + 5, max_unused=max_unused)
    assert listen(listener, mixed_windows(), engine) == alone
    assert engine.scheduler.preemptions > 0


@pytest.mark.integration
@pytest.mark.parametrize("precision", EXPORT_PRECISIONS)
def test_an_export_in_a_crowd_gives_the_times_and_stretches_of_its_source_alone(
    random_whisper, tmp_path, precision
):
    folder, windows = random_whisper[0], mixed_windows()[:3]
    source = start(folder, precision, kv_cache_tokens=8000)
    exported = start(export(folder, tmp_path / "export", precision), kv_cache_tokens=8000)
    expected = [listen(source, [window], source.engine)[0] for window in windows]
    assert listen(exported, windows, exported.engine) == expected
    assert len(set(expected[1][1])) > 3


@torch.inference_mode()
def test_stretches_follow_a_change_of_language_as_transformers_hears_it(tiny):
    listener, model = tiny
    speech = listener.card.speech
    german = say("Das Wetter ist heute sehr schön und wir gehen im Wald spazieren.", "de")
    samples = np.concatenate([passage(2), german, german])
    [(_, _, stretches)] = listen(listener, [Window(samples, "yo", survey=True, new_tokens=1)])
    encoded = model.model.encoder(features(samples, 80))[0]
    tokens = list(speech.languages.values())
    for first, end, languages in stretches:
        logits = model(
            encoder_outputs=(encoded[:, first:end],),
            decoder_input_ids=torch.tensor([[speech.start]]),
        ).logits[0, 0, tokens]
        theirs = dict(zip(tokens, logits.softmax(0).tolist(), strict=True))
        kept = [*sorted(theirs, key=theirs.get)[-5:], speech.languages["yo"]]
        assert languages == pytest.approx({token: theirs[token] for token in kept}, rel=2e-3)
    best = [max(each.languages, key=each.languages.get) for each in stretches]
    assert (best[0], best[-1]) == (speech.languages["en"], speech.languages["de"])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("samples", "starts"),
    [
        (192 * 320 - 1, []),
        (192 * 320, [0]),
        (192 * 320 + 1, [0, 16]),
        (384 * 320, [0, 96, 192]),
        (30 * RATE, [*range(0, 1296, 96), 1296]),
    ],
)
def test_stretches_go_as_far_as_the_samples(random_whisper, samples, starts):
    window = Window(np.resize(passage(1), samples), survey=True, new_tokens=1)
    [(_, _, stretches)] = listen(Listener(random_whisper[0]), [window])
    assert [stretch[:2] for stretch in stretches] == [(first, first + 192) for first in starts]
    assert all(sum(each.languages.values()) == pytest.approx(1) for each in stretches)


@pytest.mark.integration
@torch.inference_mode()
def test_a_sample_keeps_whispers_rules_and_is_scored_without_its_temperature(random_whisper):
    folder, model = random_whisper
    listener, greedy = Listener(folder), Window(passage(1), "en", timestamps=True, new_tokens=30)
    windows = [replace(greedy, draw=SamplingParams(0.9, seed=seed)) for seed in (1, 2)]
    answers = [choices for choices, _ in listener.transcribe([*windows, greedy])]
    assert len({tuple(choice.token for choice in each) for each in answers}) == 3

    tokens, edited = [choice.token for choice in answers[0]], []

    def force(ids, scores):
        edited.append(scores[0].log_softmax(0)[token := tokens[len(edited)]].item())
        return torch.where(torch.arange(scores.shape[1]) == token, 0.0, -torch.inf)[None]

    prepare = model._retrieve_logit_processors
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            model, "_retrieve_logit_processors", lambda **given: [*prepare(**given), force]
        )
        model.generate(
            features(greedy.samples, 128),
            language="en",
            task="transcribe",
            return_timestamps=True,
            max_new_tokens=len(tokens),
            force_unique_generate_call=True,
        )
    assert [choice.logprob.value for choice in answers[0]] == pytest.approx(edited, abs=2e-3)


LATER_HALF = ((1, 0), (1, 1), (2, 0), (2, 1))


@pytest.mark.parametrize(
    ("heads", "width", "spec", "warning"),
    [
        (HEADS, 3, AlignmentSpec(((2, 1), (0, 0), (1, 1)), 3), ""),
        (None, None, AlignmentSpec(LATER_HALF, 7), ""),
        ([], 1, AlignmentSpec(LATER_HALF, 1), ""),
        *(
            (heads, 7, AlignmentSpec(LATER_HALF, 7), "alignment_heads is")
            for heads in ([[1, 0], [3, 0]], [[0, 2]], [[-1, 0]], [[1]], [[1, True]], [1, 0], "all")
        ),
        *(
            (None, width, AlignmentSpec(LATER_HALF, 7), "median_filter_width is")
            for width in (4, -1, "5", 10**9 + 1)
        ),
    ],
)
def test_alignment_settings_that_do_not_fit_are_named_and_replaced(
    random_whisper, tmp_path, caplog, heads, width, spec, warning
):
    config = json.loads((random_whisper[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"median_filter_width": width}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"alignment_heads": heads}))
    with caplog.at_level(logging.WARNING):
        assert read_alignment(tmp_path, Whisper.read_config(tmp_path)) == spec
    assert warning in caplog.text
    assert bool(warning) == bool(caplog.text)
