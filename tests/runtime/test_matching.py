"""Any walk through the masks gives a valid answer, and a mask depends only on the tokens."""

import random
import sys
import threading

import pytest
from tokenizers import Tokenizer, decoders, models

from tests.support import tiny
from tests.support.formats import (
    END,
    PERSON,
    REGEXES,
    SCHEMAS,
    check_json,
    check_regex,
    matcher,
    tiny_matchers,
)
from tests.support.walks import allowed, walk
from tokenloom.runtime.grammars import GrammarError
from tokenloom.runtime.matching import allows
from tokenloom_gateway.dispatch.vocabulary import Vocabulary
from tokenloom_gateway.generation.outputs import Detokenizer

TOKENIZERS = {"bytes": tiny.byte_level_tokenizer(), "pieces": tiny.sentencepiece_tokenizer()}
BYTES = TOKENIZERS["bytes"]


@pytest.fixture(scope="module", params=TOKENIZERS)
def answers(request):
    tokenizer = TOKENIZERS[request.param]
    matchers, vocabulary = tiny_matchers(tokenizer), Vocabulary(tokenizer.to_str())
    closers = [
        END,
        *(tokenizer.token_to_id(c) or tokenizer.token_to_id(f"<0x{ord(c):X}>") for c in '"]},'),
    ]

    def walks(format):
        for seed in range(15):
            tokens = walk(matcher(matchers, format), random.Random(seed), closers)
            if tokens[-1] == END:
                text = Detokenizer(vocabulary, vocabulary.plain_text)
                yield text.push(tokens[:-1]) + text.rest()

    return lambda format: list(walks(format))


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_finished_walk_validates(answers, name):
    texts = answers(SCHEMAS[name])
    assert len(texts) >= 10
    assert len(set(texts)) > 1
    for text in texts:
        check_json(SCHEMAS[name], text)


@pytest.mark.parametrize("regex", REGEXES)
def test_every_finished_walk_matches(answers, regex):
    texts = answers(regex)
    assert len(texts) >= 10
    for text in texts:
        check_regex(regex, text)


@pytest.mark.parametrize("format", [*SCHEMAS.values(), *REGEXES], ids=[*SCHEMAS, *REGEXES])
def test_a_mask_is_the_same_after_any_rollback_or_jump(format):
    matchers, chance = tiny_matchers(BYTES), random.Random(0)
    expected = []
    for _ in range(3):
        stepping = matcher(matchers, format)
        tokens = walk(matcher(matchers, format), chance, length=40)
        expected += [(tokens[:n], stepping.mask(tokens[:n])) for n in range(len(tokens))]
    chance.shuffle(expected)
    jumping = matcher(matchers, format)
    for tokens, mask in expected:
        assert jumping.mask(tokens) == matcher(matchers, format).mask(tokens) == mask


@pytest.mark.parametrize("vocab_size", [290, 403, 1000])
def test_masks_made_side_by_side_equal_those_made_alone(vocab_size):
    matchers, chance = tiny_matchers(BYTES, vocab_size), random.Random(0)
    walks = [(each, walk(matcher(matchers, each), chance, length=6)[:-1]) for each in REGEXES]
    together = [matcher(matchers, regex) for regex, _ in walks]
    for each, (_, tokens) in zip(together, walks, strict=True):
        each.expect(tokens)
    together[0].mask(walks[0][1])
    assert all(each.made for each in together)
    for each, (regex, tokens) in zip(together, walks, strict=True):
        for asked in (tokens, tokens[:-1]):
            assert each.mask(asked) == matcher(matchers, regex).mask(asked)


def test_a_wrong_draft_is_found_and_leaves_no_trace():
    checked = matcher(tiny_matchers(BYTES), PERSON)
    good, bad = BYTES.encode('{"name":"x","age":').ids, BYTES.encode("x1").ids
    mask = checked.mask(good)
    assert checked.accepted(good + bad) == len(good)
    assert not any(checked.mask(good + bad))
    assert checked.accepted([*good, END]) == len(good)
    assert (checked.mask(good), checked.problem) == (mask, None)


def test_a_long_answer_is_read_back_at_once():
    tokens = BYTES.encode("[" + '{"a":[1,"b"]},' * 3000).ids
    assert matcher(tiny_matchers(BYTES), {}).accepted(tokens) == len(tokens)


def test_an_object_may_have_many_optional_properties():
    schema = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(1000)}}
    checked, tokens = matcher(tiny_matchers(BYTES), schema), BYTES.encode('{"p7":null}').ids
    assert all(allows(checked.mask(tokens[:at]), token) for at, token in enumerate(tokens))


def test_an_escape_cannot_give_an_additional_property_a_declared_name():
    checked = matcher(tiny_matchers(BYTES), {"properties": {"a/": {"type": "null"}}})
    for key, valid in (("b/", True), ("a/", False), (r"\u0061/", False), (r"a\/", False)):
        tokens = BYTES.encode(f'{{"{key}":1}}').ids
        assert (checked.accepted(tokens) == len(tokens)) == valid, key


@pytest.mark.parametrize("vocab_size", [290, 1000])
def test_control_tokens_and_padding_are_never_allowed(vocab_size):
    mask = matcher(tiny_matchers(BYTES, vocab_size), "(?s).+").mask([])
    assert len(mask) == -(-vocab_size // 32) * 4
    assert set(allowed(mask)) <= set(range(3, BYTES.get_vocab_size()))


def test_every_end_token_is_allowed_just_when_the_answer_is_whole():
    a, b = BYTES.token_to_id("a"), BYTES.token_to_id("b")
    checked = matcher(tiny_matchers(BYTES, end_tokens=(END, 1, b, 400)), "[ab]{2}")
    assert not any(allows(checked.mask([a]), token) for token in (END, 1, b, 400))
    assert allowed(checked.mask([a, a])) == [1, END, b, 400]


def test_a_model_that_cannot_be_constrained_says_why():
    with pytest.raises(GrammarError, match="no end token"):
        matcher(tiny_matchers(BYTES, end_tokens=()), "a")
    words = Tokenizer(models.WordPiece({"a": 0, "##b": 1, "[UNK]": 2}))
    words.decoder = decoders.WordPiece()
    with pytest.raises(GrammarError, match="tokenizer is unfit"):
        matcher(tiny_matchers(words), "a")


def test_other_threads_run_while_a_grammar_compiles():
    """Switching is turned off, so the other thread runs only if the library lets go of the GIL."""
    matchers, compiling, seen = tiny_matchers(BYTES), threading.Event(), threading.Event()
    matcher(matchers, "a")
    other = threading.Thread(target=lambda: compiling.wait() and seen.set())
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        compiling.set()
        assert any(
            matcher(matchers, "|".join(f"a{{{n}}}b{size}" for n in range(500))) and seen.is_set()
            for size in range(200)
        )
    finally:
        sys.setswitchinterval(interval)
        other.join()
