import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models

from tests.support import tiny
from tests.support.processes import GPT2
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom_gateway.dispatch.vocabulary import Vocabulary
from tokenloom_gateway.generation.outputs import Detokenizer


@pytest.fixture(
    scope="module",
    params=[pytest.param("gpt2", marks=pytest.mark.integration), "byte-level", "sentencepiece"],
)
def pair(request):
    if request.param == "gpt2":
        folder = fetch(ModelSource.parse(GPT2), weights=False)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    elif request.param == "byte-level":
        tokenizer = tiny.byte_level_tokenizer()
    else:
        tokenizer = tiny.sentencepiece_tokenizer()
    return tokenizer, Vocabulary(tokenizer.to_str())


def pieces(vocabulary, ids, prompt=()):
    detokenizer = Detokenizer(vocabulary, prompt)
    return [*(detokenizer.push([token]) for token in ids), detokenizer.rest()]


def plain_ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


@settings(max_examples=300)
@given(data=st.data())
def test_pieces_of_any_ids_join_to_decoding_them_at_once(pair, data):
    tokenizer, vocabulary = pair
    stray = st.lists(st.integers(0, 300) | st.integers(0, tokenizer.get_vocab_size() + 3))
    words = st.text("the cat,\n é🙈語\ufffd").map(lambda text: plain_ids(tokenizer, text))
    ids = [token for run in data.draw(st.lists(stray | words, max_size=5)) for token in run]
    assert "".join(pieces(vocabulary, ids)) == tokenizer.decode(ids, skip_special_tokens=False)


def test_a_character_is_never_split(pair):
    tokenizer, vocabulary = pair
    text = "the 🙉🦩 cat , 鬱 the"
    assert "".join(pieces(vocabulary, plain_ids(tokenizer, text))[:-1]) == text


def test_the_space_between_prompt_and_answer_is_kept(pair):
    tokenizer, vocabulary = pair
    for prompt in ("the cat", "the 🦩"):
        ids, length = tokenizer.encode(f"{prompt} sat on").ids, len(tokenizer.encode(prompt).ids)
        assert "".join(pieces(vocabulary, ids[length:], ids[:length])) == " sat on"


def test_a_new_text_after_a_control_token_starts_without_a_space():
    tokenizer = tiny.sentencepiece_tokenizer()
    answer = plain_ids(tokenizer, "the cat")
    assert "".join(pieces(Vocabulary(tokenizer.to_str()), answer, [1])) == "the cat"


def test_a_prompt_that_ends_inside_a_character_is_not_echoed(pair):
    tokenizer, vocabulary = pair
    ids = plain_ids(tokenizer, "the cat🦩")
    assert "".join(pieces(vocabulary, ids[-1:], ids[:-1])) == tokenizer.decode(ids[-1:])


@given(st.text())
def test_the_bytes_of_tokens_join_to_their_text(pair, text):
    tokenizer, vocabulary = pair
    text = f" the cat{text} 🦩\xad\ufffd\x7f".replace("▁", "")
    ids = plain_ids(tokenizer, text)
    assert b"".join(map(vocabulary.bytes_of, ids)) == text.encode()


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("spelling", ["smørbrød", "Ġé", "日本 é", "é\n"])
def test_an_added_token_is_its_own_text_in_a_byte_level_vocabulary(spelling, special):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens([AddedToken(spelling, special=special)])
    vocabulary, text = Vocabulary(tokenizer.to_str()), f"café 🙈{spelling}語{spelling}"
    ids, added = plain_ids(tokenizer, text), tokenizer.token_to_id(spelling)
    assert ids.count(added) == 2
    assert "".join(pieces(vocabulary, ids)) == vocabulary.decode_all([ids])[0] == text
    assert vocabulary.bytes_of(added) == spelling.encode()


def test_a_long_run_of_broken_bytes_is_not_decoded_again_for_each(monkeypatch):
    tokenizer = tiny.byte_level_tokenizer()
    vocabulary, lengths = Vocabulary(tokenizer.to_str()), []
    ids = plain_ids(tokenizer, "鬱")[:1] * 500 + plain_ids(tokenizer, "鬱 the")
    expected, decode = vocabulary.decode(ids), vocabulary.decode
    monkeypatch.setattr(vocabulary, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    assert "".join(pieces(vocabulary, ids)) == expected
    assert max(lengths) < 10


def test_a_decoder_that_looks_at_neighbours_is_asked_for_every_token():
    tokenizer = Tokenizer(models.WordLevel({"a</w>": 0, "b": 1}, "b"))
    tokenizer.decoder = decoders.BPEDecoder()
    vocabulary, ids = Vocabulary(tokenizer.to_str()), [0, 1, 1, 0, 0, 1]
    assert "".join(pieces(vocabulary, ids)) == tokenizer.decode(ids) == "a bba a b"
