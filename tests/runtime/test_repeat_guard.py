"""No answer repeats a name or a set's item, nor is led to where only a repeat could follow."""

import json
import random

import pytest

from tests.support.formats import DIGIT, END, check_json, matcher, record, tiny_matchers
from tests.support.walks import MATCHERS, TOKENIZER, allowed, takes_text, walk

BIT = DIGIT | {"maximum": 1}


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def keyed(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": BIT}


SCHEMAS = {
    "words": set_of({"enum": ["a", "ab", "the", 'the "cat"', None, True]}),
    "letters": set_of({"type": "string", "pattern": "^[ab]{0,2}$"}, minItems=7),
    "integers": set_of(DIGIT | {"maximum": 12}),
    "numbers": set_of({"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.1}),
    "records": set_of(record(a=BIT, b={"type": "boolean"})),
    "sets": set_of(set_of(BIT)),
    "names": keyed({"pattern": "^[ab]{1,2}$"}),
    "listed names": keyed({"enum": ["a", "the", "then"]}) | {"minProperties": 3},
    "deep": record(a={"type": "array", "items": record(b=set_of(BIT)), "maxItems": 2}),
}


@pytest.fixture(scope="module")
def crossing():
    """With tokens that end one value and start the next, as real vocabularies have."""
    tokenizer = type(TOKENIZER).from_str(TOKENIZER.to_str())
    tokenizer.add_tokens(['",', '","', '", "', '":', '"]', ',"', "},{", "],", ',""', ',"a"', ".0"])
    return tokenizer, tiny_matchers(tokenizer, tokenizer.get_vocab_size())


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_writer_that_never_wants_to_stop_runs_out_of_values_and_closes(crossing, name):
    tokenizer, matchers = crossing
    commas = [token for text, token in sorted(tokenizer.get_vocab().items()) if "," in text]
    checked = matcher(matchers, SCHEMAS[name])
    for seed in range(12):
        *tokens, last = walk(checked, random.Random(seed), commas, 400, bias=0.9)
        assert last == END
        json.loads(text := tokenizer.decode(tokens), object_pairs_hook=without_repeats)
        check_json(SCHEMAS[name], text)


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_mask_is_the_same_after_any_rollback_or_fork(name):
    chance, stepping = random.Random(0), matcher(MATCHERS, SCHEMAS[name])
    tokens = walk(stepping, chance, [TOKENIZER.token_to_id(",")], 400, bias=0.95)[:-1]
    for count in (0, *chance.choices(range(len(tokens)), k=10)):
        fresh = matcher(MATCHERS, SCHEMAS[name]).mask(tokens[:count])
        assert stepping.fork().mask(tokens[:count]) == stepping.mask(tokens[:count]) == fresh


@pytest.mark.parametrize(
    ("schema", "text", "valid"),
    [
        ({}, '{"a":1, "b":{"a":"a"},"ab":["a","a"]}', True),
        ({}, '{"a":1,"b":{"c":1}, "a":2}', False),
        ({}, r'{"a\"":1,"a\\":"\",\"a","a":3}', True),
        ({}, r'[{"\"":1,"\"":2}]', False),
        (set_of({}), '[1,"1",[1],true,1.5,{"a":1},{"a":[1,1]},"a b","ab"]', True),
        (set_of({}), "[10,1.0e1]", False),
        (set_of({}), "[0,-0]", False),
        (set_of({}), '[{"a":1,"b":2},{"b": 2.0, "a":1}]', False),
        (record(a=set_of({}), b={}), '{"a":[1],"b":[1,1]}', True),
        ({"prefixItems": [{}, set_of({})]}, "[[1,1],[1],[1,1]]", True),
        ({"prefixItems": [{}, set_of({})]}, "[[],[1,1]]", False),
    ],
)
def test_only_true_repeats_are_refused(schema, text, valid):
    assert takes_text(matcher(MATCHERS, schema), text) == valid


def test_the_token_that_would_complete_a_repeat_is_the_only_one_banned():
    checked, quote = matcher(MATCHERS, {}), TOKENIZER.token_to_id('"')
    free, repeating = (TOKENIZER.encode(f'{{"a":1,"{name}').ids for name in "ba")
    assert set(allowed(checked.mask(free))) - set(allowed(checked.mask(repeating))) == {quote}
    assert checked.accepted([*repeating, quote]) == len(repeating)
    assert checked.problem is None
