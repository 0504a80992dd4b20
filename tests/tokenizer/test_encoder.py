import shutil

import pytest
import transformers

from tests.support import tiny
from tests.support.processes import GPT2
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom.runtime.padding import strip_padding
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_tokenizer import encoder as module
from tokenloom_tokenizer.encoder import Encoder

TEXTS = ["", "Hello", "  two  spaces\n\n", "a<|endoftext|>b", "🙈 日本語 1234", "\x00\r\n"]


@pytest.fixture(scope="module")
def gpt2(integration):
    return fetch(ModelSource.parse(GPT2), weights=False)


def encode(folder, texts, **options):
    items = [EncodeItem(text=text, **options) for text in texts]
    return strip_padding(Encoder(folder).encode(items).ids)


@pytest.mark.parametrize("literal", [False, True])
def test_ids_equal_those_of_transformers(gpt2, literal):
    expected = transformers.AutoTokenizer.from_pretrained(gpt2, split_special_tokens=literal)(TEXTS)
    assert encode(gpt2, TEXTS, literal_special_tokens=literal) == expected.input_ids
    assert (50256 in expected.input_ids[3]) != literal


def test_gpt2_saved_with_only_vocab_and_merges(gpt2, tmp_path):
    for name in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(gpt2 / name, tmp_path)
    assert encode(tmp_path, TEXTS) == encode(gpt2, TEXTS)


def test_keep_last_keeps_the_end_and_reports_the_whole(gpt2):
    items = [EncodeItem(text="a b c d", keep_last=count) for count in (2, 9)]
    response = Encoder(gpt2).encode(items)
    assert strip_padding(response.ids) == [[269, 288], [64, 275, 269, 288]]
    assert response.full_lengths == [4, 4]


def test_padding_and_truncation_saved_in_the_file_are_switched_off(tmp_path):
    tokenizer = tiny.sentencepiece_tokenizer()
    expected = tokenizer.encode("the cat sat on the mat").ids
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=40)
    tiny.save_model(tmp_path, tokenizer=tokenizer)
    assert encode(tmp_path, ["the cat sat on the mat", ""]) == [expected, [1]]


def test_tokens_listed_only_in_the_tokenizer_config_are_added(tmp_path):
    tiny.save_model(tmp_path)
    size = tiny.byte_level_tokenizer().get_vocab_size()
    (tmp_path / "tokenizer_config.json").write_text("{}")
    added = {str(size): {"content": "<tool>", "special": True}}
    tiny.edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    assert encode(tmp_path, ["<tool>"]) == [[size]]


def test_a_text_far_past_the_limit_is_given_up_after_its_start(gpt2, monkeypatch):
    lengths, ids = [], module._ids
    monkeypatch.setattr(
        module, "_ids", lambda t, text, *a, **k: lengths.append(len(text)) or ids(t, text, *a, **k)
    )
    response = Encoder(gpt2).encode([EncodeItem(text="the cat " * 250_000, limit=1024)])
    assert (strip_padding(response.ids), response.uncounted) == ([[]], [0])
    assert 1024 < response.full_lengths[0] < 500_000
    assert sum(lengths) < 50_000


def test_a_long_text_of_few_tokens_is_not_given_up(gpt2):
    text = "-" * 65_000
    (whole,) = encode(gpt2, [text])
    assert encode(gpt2, [text], limit=len(whole)) == [whole]
    assert encode(gpt2, [text], limit=len(whole) - 1) == [[]]


def test_a_checkpoint_that_splits_special_tokens_has_its_text_read_literally(tmp_path):
    tiny.save_model(tmp_path)
    literal = encode(tmp_path, ["a</s>"], literal_special_tokens=True)
    assert encode(tmp_path, ["a</s>"]) != literal
    (tmp_path / "tokenizer_config.json").write_text('{"split_special_tokens": true}')
    assert encode(tmp_path, ["a</s>"]) == literal


def test_a_prefix_space_that_only_the_settings_ask_for_is_added(gpt2, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(gpt2 / name, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids
    assert encode(tmp_path, TEXTS) == expected != encode(gpt2, TEXTS)
