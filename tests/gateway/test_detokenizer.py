import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tests.support import tiny
from tests.support.processes import GPT2
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom_gateway.text.detokenizer import Detokenizer, Vocabulary


@pytest.fixture(scope="module", params=["gpt2", "byte-level", "sentencepiece"])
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
