"""Text that a format forces comes out as that text, whatever the tokenizer would make of it."""

import json
import random

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers

from tests.support import tiny
from tests.support.formats import END, matcher, record, tiny_matchers
from tests.support.walks import allowed, walk

ADDED = ["smørbrød", "né", "日本", "<think>", "two words"]
SPECIAL = ["<repo_name>", "[INST]"]
TEXTS = [*ADDED, *SPECIAL, "</s>", "a<s>b", "x  padded  y", "e\u0301", "Ab", "a▁b"]


def normalising():
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return tokenizer


@pytest.fixture(
    scope="module", params=[tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer, normalising]
)
def answers(request):
    tokenizer = request.param()
    padded = AddedToken("padded", lstrip=True, rstrip=True, normalized=False)
    tokenizer.add_tokens([*(AddedToken(each, normalized=False) for each in ADDED), padded])
    tokenizer.add_special_tokens(SPECIAL)
    matchers = tiny_matchers(tokenizer, tokenizer.get_vocab_size())
    added = tokenizer.get_added_tokens_decoder()
    ordinary = request.param()

    def text_of(tokens):
        """Added tokens are their spelling, and the others are as the plain tokenizer reads them."""
        assert tokens.pop() == END
        assert not any(added[token].special for token in tokens if token in added)
        start, text, run = ordinary.token_to_id("a"), "", []
        for token in [*tokens, END]:
            if token in added:
                text += ordinary.decode([start, *run])[1:] + added[token].content * (token != END)
                run = []
            else:
                run.append(token)
        return text

    return lambda format: {
        text_of(walk(matcher(matchers, format), random.Random(seed))) for seed in range(4)
    }


@pytest.mark.parametrize("text", TEXTS)
def test_forced_text_is_spelled_with_ordinary_tokens(answers, text):
    regex = text.replace("[", r"\[")
    assert answers(regex) == {text}
    for schema in ({"enum": [text]}, {"type": "string", "pattern": f"^{regex}$"}):
        assert [*map(json.loads, answers(schema))] == [text]
    for answer in answers(record(**{text: {"const": text}})):
        assert json.loads(answer) == {text: text}


def test_an_added_token_stands_for_its_spelling_in_utf_8():
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens(["smørbrød"])
    token = tokenizer.token_to_id("smørbrød")
    matchers = tiny_matchers(tokenizer, tokenizer.get_vocab_size())
    assert allowed(matcher(matchers, "smørbrød!").mask([])) == [token]
    assert token in allowed(matcher(matchers, "[a-zø]{8}").mask([]))
    assert token not in allowed(matcher(matchers, "[a-zø]{7}").mask([]))


def test_an_added_token_that_the_model_has_too_stays_a_byte():
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens(["é"])  # The vocabulary's stand-in for the first byte of 銀.
    token, matchers = tokenizer.token_to_id("é"), tiny_matchers(tokenizer)
    assert token in allowed(matcher(matchers, "a|銀").mask([]))
    assert token not in allowed(matcher(matchers, "é").mask([]))


def test_text_that_only_an_end_token_spells_is_a_dead_end():
    tokenizer = tiny.byte_level_tokenizer()
    a, tilde = map(tokenizer.token_to_id, "a~")
    checked = matcher(tiny_matchers(tokenizer, end_tokens=(END, tilde)), "[ab]~c")
    assert not any(checked.mask([a]))
    assert checked.problem == "no text can complete it"
