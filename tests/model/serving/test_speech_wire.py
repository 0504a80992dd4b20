import pytest

from tests.support.rows import drain
from tests.support.speech import passage
from tests.support.tiny_whisper import save_whisper
from tests.support.transcribing import Window
from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import worker_pb2
from tokenloom_model import startup
from tokenloom_model.serving import wire
from tokenloom_model.settings import WorkerSettings


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_whisper(folder := tmp_path_factory.mktemp("whisper"))
    return startup.load("whisper", folder, WorkerSettings(threads=1, prefix_cache=False))


def row_message(model, **fields):
    fields = {
        "audio": worker_pb2.Audio(samples=passage(1).tobytes(), detect_language=True),
        "max_new_tokens": 30,
        "end_tokens": [model.card.speech.end],
        "repetition_penalty": 1,
    } | fields
    return worker_pb2.Row(**fields)


def prompt(model):
    return Window(passage(1), timestamps=True, previous=(20, 21)).prompt(model.card.speech)


def attempt(model, **fields):
    """The speech report, where the outputs start, and their tokens and log-probabilities."""
    updates = []
    row = wire.read_row(row_message(model, **fields), prompt(model), model)
    for event in drain(model.engine, row):
        wire.write_event(event, update := worker_pb2.RowUpdate())
        updates.append(update)
    outputs = [update.output for update in updates[1:]]
    pairs = [pair for out in outputs for pair in zip(out.token_ids, out.logprobs, strict=True)]
    return updates[0].prompt.speech, updates[1].position, pairs


def test_the_worker_says_that_it_transcribes(model):
    assert wire.hello(model).speech


@pytest.mark.integration
@pytest.mark.parametrize("delivered", [1, 2, 3, 17])
def test_a_retry_goes_on_from_the_tokens_so_far_with_the_same_bits(model, delivered):
    report, position, pairs = attempt(model)
    assert (position, len(pairs)) == (0, 30)
    assert report.language_token in model.card.speech.languages.values()
    assert report.language_probability > 1 / 3 > report.no_speech_probability > 0
    generated = [token for token, _ in pairs[:delivered]]
    assert attempt(model, generated=generated) == (report, delivered, pairs[delivered:])


def endings(model, **fields):
    """The stretches, and for each output its length and the token times beside its finish."""
    audio = {"samples": passage(2).tobytes(), "align": True, "survey_languages": True}
    row = wire.read_row(row_message(model, audio=audio, **fields), prompt(model), model)
    updates = []
    for event in drain(model.engine, row):
        wire.write_event(event, update := worker_pb2.RowUpdate())
        updates.append(update)
    assert all(bool(each.token_ends) == bool(each.output.finish_reason) for each in updates)
    ended = [each for each in updates if each.token_ends]
    assert all(len(e.token_ends) == e.position + len(e.output.token_ids) for e in ended)
    tokens = [token for each in updates for token in each.output.token_ids]
    return list(updates[0].prompt.speech.stretches), [list(e.token_ends) for e in ended], tokens


@pytest.mark.integration
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 1, "seed": 3}])
@pytest.mark.parametrize("delivered", [1, 17, 29])
def test_a_retry_gives_the_times_of_earlier_attempts_tokens_too(model, sampling, delivered):
    stretches, [ends], tokens = endings(model, sampling=sampling)
    assert (stretches[1].start, stretches[1].end, len(stretches[1].languages)) == (96, 288, 3)
    assert len(set(ends)) > 3
    resumed = endings(model, sampling=sampling, generated=tokens[:delivered])
    assert resumed == (stretches, [ends], tokens[delivered:])


@pytest.mark.integration
def test_each_returned_beam_has_its_own_times(model):
    best, *others = endings(model, beams={"width": 4, "returned": 4, "length_penalty": 1})[1]
    assert endings(model, beams={"width": 4, "returned": 1, "length_penalty": 1})[1] == [best]
    assert len(others) == 3
    assert others != [best] * 3


@pytest.mark.integration
@pytest.mark.parametrize("flag", ["detect_language", "survey_languages"])
def test_an_english_only_model_cannot_be_asked_for_languages(tmp_path, flag):
    save_whisper(tmp_path, multilingual=False)
    english = startup.load("english", tmp_path, WorkerSettings(threads=1))
    with pytest.raises(RequestError, match="knows only English"):
        wire.read_row(row_message(english, audio={flag: True}), prompt(english), english)


@pytest.mark.integration
def test_beams_replay_to_the_same_answer(model):
    beams = worker_pb2.Beams(width=3, returned=1, length_penalty=1)
    assert attempt(model, beams=beams) == attempt(model, beams=beams) != attempt(model)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("fields", "kept", "cause"),
    [
        ({"audio": None}, None, "cannot continue or score text"),
        ({"audio": {"samples": bytes(3)}}, None, "3 bytes are not a window"),
        ({"audio": {"samples": bytes(960_002)}}, None, "at most 30 s"),
        ({"score_from": 1}, None, "not scored"),
        ({"max_new_tokens": 64}, None, "do not fit the model's context"),
        ({}, 3, "no start token"),
        ({}, 4, "no language"),
    ],
)
def test_a_row_that_is_not_a_window_of_speech_is_rejected(model, fields, kept, cause):
    with pytest.raises(RequestError, match=cause):
        wire.read_row(row_message(model, **fields), prompt(model)[:kept], model)


@pytest.mark.integration
def test_a_text_model_rejects_audio(model, tiny_model):
    text_model = startup.load("tiny", tiny_model, WorkerSettings(threads=1, kv_cache_tokens=64))
    assert not wire.hello(text_model).speech
    with pytest.raises(RequestError, match="cannot transcribe audio"):
        wire.read_row(row_message(model), [3], text_model)


def test_the_worker_announces_its_tasks_and_features(model):
    assert wire.hello(model).tasks == ["transcribe"]
    assert {"audio.align", "logit_bias"} <= set(wire.hello(model).features)


@pytest.mark.parametrize("part", ["Row", "Audio", "Sampling", "Beams"])
@pytest.mark.integration
def test_a_row_with_a_field_that_the_worker_does_not_know_is_rejected(model, part):
    message = row_message(model)
    field_15_000 = b"\xc0\xa9\x07\x01"
    (message if part == "Row" else getattr(message, part.lower())).MergeFromString(field_15_000)
    with pytest.raises(RequestError, match=f"does not know {part} field number 15000"):
        wire.read_row(message, prompt(model), model)
