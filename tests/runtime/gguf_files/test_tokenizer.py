import json
import random
import shutil
from pathlib import Path

import gguf
import pytest
from tokenizers import Tokenizer

from scripts.make_gguf import LLAMA_CPP, Conversion, convert
from tests.support import tiny
from tests.support.gguf_files import conversion, rewritten, save_checkpoint, train_sentencepiece
from tests.support.processes import GPT2, SMOLLM2
from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.gguf_files.header import read_header
from tokenloom.runtime.gguf_files.tokenizer import tokenizer_definition
from tokenloom.runtime.gguf_files.vocabulary import Vocabulary
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom.runtime.padding import strip_padding
from tokenloom.runtime.tokenizer_loading import load_tokenizer
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_model.generation_config import SamplingDefaults, read_sampling_defaults
from tokenloom_tokenizer.encoder import Encoder

pytestmark = pytest.mark.integration

VOCABULARY = ("--vocab-only",)
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
PROSE = (Path(__file__).parents[3] / "LICENSE").read_text()
PIECES = [*PROSE.split()[:150], *" " * 60, *"\n\t\r.,'!0123456789", "'s", "'LL", "12345", "  "]
PIECES += ["naïve", "e\u0301", "日本語", "🙈", "\u00a0", "Привет", "\n\n", "    ", "</s", "<|"]
CHAT = {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " a"}]}


def random_texts(extra=()):
    chance = random.Random(0)
    texts = [
        "".join(chance.choices([*PIECES, *extra], k=chance.randint(1, 30))) for _ in range(500)
    ]
    return [PROSE, *texts]


def ids_of(tokenizer, texts, special=False):
    return [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=special)]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """For each, its folder and a GGUF file with no tensors."""
    scratch = tmp_path_factory.mktemp("published")
    folders = {name: fetch(ModelSource.parse(name), False) for name in (GPT2, SMOLLM2, SMOLLM3)}
    pairs = {name: (folder, scratch / f"{folder.name}.gguf") for name, folder in folders.items()}
    weights = shutil.ignore_patterns("*.safetensors*")  # The cache may hold some and not others.
    convert(
        Conversion(shutil.copytree(folder, scratch / name, ignore=weights), path, "F16", VOCABULARY)
        for name, (folder, path) in pairs.items()
    )
    return pairs


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, SMOLLM3])
def test_ids_and_texts_are_those_of_the_original_tokenizer(name, published):
    folder, path = published[name]
    original, ours = load_tokenizer(folder), load_tokenizer(path)
    added = [token.content for token in original.get_added_tokens_decoder().values()]
    texts = random_texts(added[:20])
    expected = ids_of(original, texts, special=True)
    assert ids_of(ours, texts, special=True) == expected
    assert ours.decode_batch(expected, False) == original.decode_batch(expected, False)
    assert ours.get_vocab() == original.get_vocab()
    card, original_card = read_card(path), read_card(folder)
    assert card.start_token == original_card.start_token
    assert card.end_tokens[: len(original_card.end_tokens)] == original_card.end_tokens


@pytest.mark.parametrize("name", [SMOLLM2, SMOLLM3])
def test_a_chat_has_the_ids_that_the_checkpoint_gives_it(name, published):
    original, ours = (Encoder(each).encode([EncodeItem(chat=CHAT)]) for each in published[name])
    assert not ours.refusals
    assert strip_padding(ours.ids) == strip_padding(original.ids)


def test_sampling_defaults_are_those_of_the_checkpoint(published):
    folder, path = published[SMOLLM3]
    assert read_sampling_defaults(path) == read_sampling_defaults(folder) != SamplingDefaults()


def assert_gives_the_recorded_ids(vocabulary):
    """llama.cpp keeps each sample with the ids that the original tokenizer gave some texts."""
    tokenizer = Tokenizer.from_str(json.dumps(tokenizer_definition(vocabulary)))
    inputs, outputs = (Path(f"{vocabulary.header.path}.{end}") for end in ("inp", "out"))
    separator = "\n__ggml_vocab_test__\n"
    texts = inputs.read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in outputs.read_text().splitlines()]
    assert len(texts) > 40
    assert ids_of(tokenizer, texts) == expected


def sample(name):
    return read_header(LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf")


@pytest.mark.parametrize(
    "name",
    [
        "deepseek-coder",
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "phi-3",
        "qwen2",
        "refact",
        "starcoder",
        "gemma-4",
    ],
)
def test_the_vocabularies_that_llama_cpp_keeps_give_their_recorded_ids(name):
    assert_gives_the_recorded_ids(Vocabulary(sample(name)))


def test_qwen35s_words_take_combining_marks_as_recorded(monkeypatch):
    """Those ids were recorded without the normalisation that the original tokenizer has."""
    monkeypatch.setitem((header := sample("qwen35")).values, "tokenizer.ggml.normalizer.nfc", False)
    assert_gives_the_recorded_ids(Vocabulary(header))


def test_gemma_4_ends_at_the_end_of_a_turn_and_where_a_tool_must_answer():
    vocabulary = Vocabulary(sample("gemma-4"))
    ends = {vocabulary.tokens[id_] for id_ in vocabulary.end_tokens}
    assert ends == {"<eos>", "<turn|>", "<|tool_response>"}


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        (["<|end|>"], {"<|end|>"}),
        (["<|end|>", "<|return|>", "<|call|>"], {"<|return|>", "<|call|>"}),
    ],
)
def test_gpt_oss_goes_on_past_the_end_of_its_reasoning(added, ends, monkeypatch):
    tokens = (header := sample("gpt-2")).strings("tokenizer.ggml.tokens")
    monkeypatch.setattr(type(header), "strings", lambda *_: [*added, *tokens[len(added) :]])
    vocabulary = Vocabulary(header)
    assert {vocabulary.tokens[id_] for id_ in vocabulary.end_tokens} == {"<|endoftext|>", *ends}


def test_gemmas_vocabulary_gives_its_recorded_ids(monkeypatch):
    """The sample is Gemma 4's, put in the form that the converter gives Gemma 3's."""
    header = sample("gemma-4")
    monkeypatch.setitem(header.values, "tokenizer.ggml.model", "llama")
    vocabulary = Vocabulary(header)
    for id_, text in enumerate(vocabulary.tokens):
        if len(text) > 1 and len(set(text)) == 1 and text[0] in "▁\n\t":
            vocabulary.tokens[id_] = text.replace("▁", " ")
            vocabulary.kinds[id_] = gguf.TokenType.USER_DEFINED
    assert_gives_the_recorded_ids(vocabulary)


def test_a_sentencepiece_vocabulary_gives_the_ids_of_sentencepiece(tmp_path):
    texts, expected, size = random_texts(), {}, {"vocab_size": 900}
    for family, prefix in (("mistral", True), ("phi3", True), ("gemma3_text", False)):
        save_checkpoint(folder := tmp_path / family, family, pad_token_id=0, **size)
        (folder / "tokenizer.json").unlink()
        options = {"add_dummy_prefix": prefix, "allow_whitespace_only_pieces": True} | size
        expected[folder] = train_sentencepiece(folder, texts, PROSE.splitlines(), **options)
    convert(conversion(folder, "F16", *VOCABULARY) for folder in expected)
    for folder, ids in expected.items():
        tokenizer = load_tokenizer(folder / "model.gguf")
        assert ids_of(tokenizer, texts, special=True) == [[1, *each] for each in ids]
        assert tokenizer.decode_batch(ids) == texts


@pytest.mark.parametrize(
    ("scheme", "pieces"),
    [
        (None, ["▁Hi", "</s>", "▁ok"]),
        ("always", ["▁Hi", "</s>", "▁ok"]),
        ("first", ["▁Hi", "</s>", "ok"]),
        ("never", ["Hi", "</s>", "ok"]),
    ],
)
def test_a_space_follows_a_control_token_unless_the_file_says_otherwise(
    monkeypatch, scheme, pieces
):
    header = sample("llama-spm")
    monkeypatch.setitem(header.values, "tokenizer.ggml.metaspace.prepend_scheme", scheme)
    tokenizer = Tokenizer.from_str(json.dumps(tokenizer_definition(Vocabulary(header))))
    assert tokenizer.encode("Hi</s>ok", add_special_tokens=False).tokens == pieces


def test_a_turn_ends_at_the_stated_tokens_and_at_those_spelt_as_ends(tiny_gguf, tmp_path):
    assert read_card(tiny_gguf.whole).end_tokens == (2,)
    tokens = read_header(tiny_gguf.whole).strings("tokenizer.ggml.tokens")
    tokens[last := tiny.VOCAB_SIZE - 1] = "<|im_end|>"
    values = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eot_token_id": 0}
    card = read_card(rewritten(tiny_gguf.whole, tmp_path / "model.gguf", values))
    assert card.end_tokens == (2, 0, last)
    assert card.tokenizer_hash != read_card(tiny_gguf.whole).tokenizer_hash
