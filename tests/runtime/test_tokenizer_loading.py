import json
import shutil

import pytest
import transformers

from tests.support.processes import GPT2
from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom.runtime.tokenizer_loading import load_tokenizer

pytestmark = pytest.mark.integration
TEXT = "a <one> smørbrød<two>  <three> <|endoftext|> b<pad>"
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
END = {"content": "<|endoftext|>", "special": True, "normalized": True}
FILES = {
    "added_tokens.json": {ADDED: {"<two>": 50258, "smørbrød": 50257}},
    "added and special": {
        ADDED: {"<two>": 50257, "<one>": 50258},
        MAP: {"pad_token": "<one>", "eos_token": "<three>"},
    },
    "additional": {CONFIG: {"additional_special_tokens": ["<two>", "<one>"]}},
    "additional, in the map": {MAP: {"additional_special_tokens": ["<two>", "<one>"]}},
    "extra": {CONFIG: {"extra_special_tokens": ["<two>", "<one>"], "pad_token": "<pad>"}},
    "extra, by name": {CONFIG: {"extra_special_tokens": {"image_token": "<one>"}}},
    "a role of the model's own": {CONFIG: {"image_token": "<one>", "mask_token": "<two>"}},
    "roles in their order": {CONFIG: {"pad_token": "<pad>", "bos_token": "<two>"}},
    "an object with flags": {MAP: {"pad_token": {"content": "<three>", "lstrip": True}}},
    "the map wins": {CONFIG: {"pad_token": "<one>"}, MAP: {"pad_token": "<two>"}},
    "a list wins": {
        CONFIG: {"added_tokens_decoder": {"50257": {"content": "<one>"}}, "pad_token": "<pad>"},
        MAP: {"mask_token": "<three>"},
        ADDED: {"<two>": 50257},
    },
    "a list's flags win": {CONFIG: {"added_tokens_decoder": {"50256": END | {"lstrip": True}}}},
}


def checkpoint(folder, vocabulary, files, vocab_size=50300):
    source = fetch(ModelSource.parse(GPT2), weights=False)
    for name in vocabulary:
        shutil.copy(source / name, folder)
    config = {"model_type": "gpt2", "vocab_size": vocab_size}
    for name, content in ({"config.json": config} | files).items():
        (folder / name).write_text(json.dumps(content))
    return folder


def assert_agrees(folder):
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = ours.encode(TEXT).ids
    assert ids == theirs(TEXT).input_ids
    assert ours.decode(ids) == theirs.backend_tokenizer.decode(ids)  # Without the special ones.


@pytest.mark.parametrize("vocabulary", [["tokenizer.json"], ["vocab.json", "merges.txt"]])
@pytest.mark.parametrize("case", FILES)
def test_added_tokens_get_the_ids_that_transformers_gives_them(tmp_path, vocabulary, case):
    plain = load_tokenizer(checkpoint(tmp_path, vocabulary, {})).encode(TEXT).ids
    assert_agrees(checkpoint(tmp_path, vocabulary, FILES[case]))
    assert load_tokenizer(tmp_path).encode(TEXT).ids != plain


@pytest.mark.parametrize("flag", ["add_bos_token", "add_eos_token"])
def test_a_vocabulary_without_a_tokenizer_json_gets_its_start_and_end_tokens(tmp_path, flag):
    assert_agrees(checkpoint(tmp_path, ["vocab.json", "merges.txt"], {CONFIG: {flag: True}}))


def test_a_named_token_that_the_model_has_no_row_for_stays_text(tmp_path):
    checkpoint(tmp_path, ["tokenizer.json"], {CONFIG: {"pad_token": "<pad>"}}, vocab_size=50257)
    assert max(load_tokenizer(tmp_path).encode("<pad>").ids) < 50257


def test_added_tokens_json_enters_the_hash_only_if_it_adds_something(tmp_path):
    def hashed(added):
        return read_card(checkpoint(tmp_path, ["tokenizer.json"], added)).tokenizer_hash

    plain = hashed({})
    assert hashed({ADDED: {"<|endoftext|>": 50256}}) == plain
    orders = [{"<one>": 50257, "<two>": 50258}, {"<one>": 50258, "<two>": 50257}]
    assert len({plain, *(hashed({ADDED: order}) for order in orders)}) == 3


def test_a_malformed_list_of_added_tokens_is_a_clear_error(tmp_path):
    checkpoint(tmp_path, ["tokenizer.json"], {ADDED: ["<one>"]})
    with pytest.raises(FatalError, match=r"added_tokens\.json must hold a JSON object"):
        load_tokenizer(tmp_path)
