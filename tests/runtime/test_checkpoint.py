import json

import pytest

from tests.support import tiny
from tests.support.processes import DISTILGPT2
from tests.support.speech import WHISPER_TINY
from tokenloom import Client
from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.hub import ModelSource, fetch

CONFIG, MAP = "tokenizer_config.json", "special_tokens_map.json"
TURN_END = tiny.byte_level_tokenizer().get_vocab_size()


def tokenizer():
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|turn_end|>"])
    return tokenizer


def card(folder, files=None, **config):
    tokenizer().save(str(folder / "tokenizer.json"))
    config = {"model_type": "llama", "vocab_size": tiny.VOCAB_SIZE} | config
    for name, content in ({"config.json": config} | (files or {})).items():
        (folder / name).write_text(json.dumps(content))
    return read_card(folder)


@pytest.mark.parametrize("name", [CONFIG, MAP])
@pytest.mark.parametrize("token", ["<|turn_end|>", {"content": "<|turn_end|>", "lstrip": False}])
def test_an_end_token_that_only_the_tokenizer_names_is_an_end_token(tmp_path, name, token):
    assert card(tmp_path, {name: {"eos_token": token}}, eos_token_id=2).end_tokens == (2, TURN_END)


def test_an_end_token_that_the_config_names_too_counts_once(tmp_path):
    files = {CONFIG: {"eos_token": "</s>"}, MAP: {"eos_token": "</s>"}}
    assert card(tmp_path, files, eos_token_id=[7, 2]).end_tokens == (7, 2)


def test_an_end_token_outside_the_models_vocabulary_is_left_out(tmp_path):
    files = {CONFIG: {"eos_token": "<|turn_end|>"}}
    assert card(tmp_path, files, eos_token_id=2, vocab_size=TURN_END).end_tokens == (2,)


def test_tokens_that_no_config_states_are_the_tokenizers_or_else_the_classs(tmp_path):
    assert (card(tmp_path).start_token, card(tmp_path).end_tokens) == (1, (2,))
    assert card(tmp_path, eos_token_id=None).end_tokens == ()
    named = card(tmp_path, {CONFIG: {"bos_token": "<unk>", "eos_token": "<|turn_end|>"}})
    assert (named.start_token, named.end_tokens) == (0, (TURN_END,))


def test_a_stop_string_ends_answers_if_it_is_an_added_token_and_is_otherwise_refused(tmp_path):
    def ends(stops):
        return card(tmp_path, {"generation_config.json": {"stop_strings": stops}}).end_tokens

    assert ends("<|turn_end|>") == ends(["<|turn_end|>", "</s>"]) == (2, TURN_END)
    with pytest.raises(FatalError, match="stop_strings has 'User:'"):
        ends(["User:"])


def test_generation_stops_at_the_tokenizers_end_token(tmp_path, deployment):
    model = tiny.save_model(tmp_path, "gpt2", tokenizer())
    model.transformer.ln_f.bias.data[0] = model.lm_head.weight.data[TURN_END, 0] = 20
    model.save_pretrained(tmp_path)
    (tmp_path / CONFIG).write_text(json.dumps({"eos_token": "<|turn_end|>"}))
    deployment.serve(f"--model={tmp_path}", "--threads=1")
    with Client(deployment.address) as client:
        answer = client.generate("the cat", max_new_tokens=5)
    assert (answer.finish_reason, answer.token_ids) == ("eos", [TURN_END])


def test_a_processors_chat_template_enters_the_hash_only_if_there_is_no_other(tmp_path):
    def hashes(settings):
        files = ({CONFIG: settings, "chat_template.json": {"chat_template": t}} for t in "ab")
        return {card(tmp_path, each).tokenizer_hash for each in files}

    assert (len(hashes({})), len(hashes({"chat_template": "c"}))) == (2, 1)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model", "released"),
    [
        (DISTILGPT2, "926ee444ef3e88e5a6ff9f8d96051f7b"),
        (WHISPER_TINY, "0e0ddaea42f66cd62fa779b5fad7c17b"),
    ],
)
def test_a_checkpoint_that_was_read_in_full_keeps_its_released_hash(model, released):
    assert read_card(fetch(ModelSource.parse(model), weights=False)).tokenizer_hash == released
