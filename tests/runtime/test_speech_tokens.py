import pytest

from tests.support.speech import WHISPER_TINY
from tests.support.tiny import edit_json
from tests.support.tiny_whisper import save_whisper
from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.hub import ModelSource, fetch


@pytest.mark.integration
def test_the_published_checkpoint_names_its_control_tokens():
    card = read_card(fetch(ModelSource.parse(WHISPER_TINY), weights=False))
    speech = card.speech
    assert (card.context_length, len(speech.languages), speech.languages["de"]) == (448, 99, 50261)
    assert (speech.start, speech.previous, speech.no_speech) == (50258, 50361, 50362)
    assert (speech.end, speech.first_timestamp, speech.tasks["translate"]) == (50257, 50364, 50358)


def test_an_english_only_model_has_no_languages_or_tasks(tmp_path):
    save_whisper(tmp_path, multilingual=False)
    speech = read_card(tmp_path).speech
    assert speech.languages == speech.tasks == {}


def test_what_is_suppressed_changes_the_hash(tmp_path):
    save_whisper(tmp_path)
    before = read_card(tmp_path).tokenizer_hash
    edit_json(tmp_path / "generation_config.json", suppress_tokens=[5])
    assert read_card(tmp_path).tokenizer_hash != before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("no_timestamps_token_id", None),
        ("no_timestamps_token_id", 1),
        ("lang_to_id", None),
        ("suppress_tokens", [10**6]),
        ("max_initial_timestamp_index", "1"),
    ],
)
def test_a_missing_or_impossible_token_is_refused_by_name(tmp_path, name, value):
    save_whisper(tmp_path)
    edit_json(tmp_path / "generation_config.json", **{name: value})
    with pytest.raises(FatalError, match=f"generation_config.json: {name} is"):
        read_card(tmp_path)
