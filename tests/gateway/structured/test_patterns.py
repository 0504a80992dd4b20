import json
import re
from itertools import product

import pytest

from tests.support import tiny
from tests.support.formats import matcher, record, tiny_matchers

TOKENIZER = tiny.byte_level_tokenizer()
MATCHERS = tiny_matchers(TOKENIZER)
MIDDLES = ["", *'"\\\n\t\r\b\f/c7]^-é']


def accepts(checked, value):
    tokens = TOKENIZER.encode(json.dumps(value, ensure_ascii=False)).ids
    return checked.accepted(tokens) == len(tokens)


@pytest.mark.parametrize(
    ("middle", "in_python"),
    [
        *((each, each) for each in ('[^"]', r'[^"\\]', r"[^\\]*", r'[^\n"]', r"[\x00-\x1f]")),
        *((each, each) for each in (r"(\x01|cc)", r"(\v|cc)", "(\x7f|cc)", r"([\x01]|cc)")),
        *((each, each) for each in ("[]c]", '[^]"]', r"[\]^-]", r"[\d-]", r"\x22", r"\\|\[", ".")),
        (r"\p{Cc}", r"[\x00-\x1f]"),
        ('[^"[:alpha:]]', '[^"a-zA-Z]'),
    ],
)
def test_a_pattern_allows_just_the_characters_that_it_names(middle, in_python):
    checked = matcher(MATCHERS, {"type": "string", "pattern": f"^a(?:{middle})b$"})
    allowed = [each for each in MIDDLES if accepts(checked, f"a{each}b")]
    assert allowed == [each for each in MIDDLES if re.fullmatch(in_python, each)]


def test_so_does_a_pattern_for_names():
    checked = matcher(MATCHERS, record() | {"patternProperties": {'^[^"]$': {"const": 1}}})
    assert [name for name in 'a"\\' if accepts(checked, {name: 1})] == ["a", "\\"]


@pytest.mark.parametrize(
    "pattern",
    [
        *("ab", "^a|b$", "(^|-)a", "^(a|b$)", "a(-|$)", "(^a)?b", "^$", "", "^a{2}$", "a{b"),
        *("^(?!ab)a", "^(?=.*b)(?=.*-).{3}$", "a(?!b)", "(?i)^Ab", "^(?i:A)b", "(?x) ^ a \\- # c"),
        *(r"^[\w-]+$", "^[a[]+$", r"^\-\/?", "^(?P<first>a)+?b*$", "^a.b$", "(?s)^a.b$"),
    ],
)
@pytest.mark.filterwarnings("ignore:Possible nested set")
def test_a_pattern_and_its_negation_part_the_strings_as_python_does(pattern):
    texts = ["".join(each) for size in range(4) for each in product("ab-{[", repeat=size)]
    texts += ["a\nb", "AB", "Ab"]
    for schema, wanted in (({"pattern": pattern}, True), ({"not": {"pattern": pattern}}, False)):
        expected = [each for each in texts if bool(re.search(pattern, each)) == wanted]
        if expected:
            checked = matcher(MATCHERS, schema)
            assert [each for each in texts if accepts(checked, each)] == expected


@pytest.mark.parametrize(
    "schema", [{"pattern": r"^\w$"}, {"pattern": r"^[^\w]$"}, {"not": {"pattern": r"\w"}}]
)
def test_a_character_on_which_validators_disagree_is_never_written(schema):
    assert not accepts(matcher(MATCHERS, schema), "é")
