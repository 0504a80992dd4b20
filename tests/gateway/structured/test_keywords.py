"""Schemas as people write them: with notes of their own, and in older drafts."""

import json

import jsonschema
import pytest

from tests.support.formats import DIGIT, WORD, matcher, record
from tests.support.walks import MATCHERS, answers, takes
from tokenloom_gateway.structured.translation import schema_grammar

VALUES = [0, 5, 10, "a", "abcdefg", [], [1], ["a"], [1, "a"], {}, {"a": 1}, {"a": 1, "b": 2}]


def draft(number, **schema):
    return {"$schema": f"http://json-schema.org/draft-0{number}/schema#", **schema}


@pytest.mark.parametrize(
    "notes",
    [
        {"minLenght": 3, "nullable": True, "self": {"format": "jsonschema", "not": 1}},
        {"x-guidance": {"whitespace_flexible": True, "lenient": True}},
        *({"format": name} for name in ("int32", "colour", "path", "password", 7)),
        {"contentEncoding": "base64", "contentMediaType": "image/png", "id": "a"},
        {"additionalItems": False, "then": False, "uniqueItems": False},
        {"$defs": {"unused": {"$dynamicRef": "#a", "$ref": "elsewhere.json"}}},
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unknown_keyword_or_format_changes_nothing(notes):
    plain, noted = record(a=WORD, b=DIGIT), record(a=WORD | notes, b=DIGIT | notes) | notes
    assert schema_grammar(json.dumps(noted)) == schema_grammar(json.dumps(plain))


@pytest.mark.parametrize(
    "schema",
    [
        draft(4, type="integer", minimum=0, exclusiveMinimum=True, maximum=10),
        draft(4, maximum=10, exclusiveMaximum=True, minimum=0, exclusiveMinimum=False),
        draft(4, items=[DIGIT], additionalItems=False),
        draft(7, items=[DIGIT, WORD]),
        draft(4, dependencies={"a": ["b"]}, properties={"a": {}, "b": {}}),
        draft(7, dependencies={"b": {"required": ["c"]}}),
        draft(4, id="http://a.test/b.json", items={"$ref": "b.json#/parts/0"}, parts=[DIGIT]),
        draft(4, items={"$ref": "#n"}, definitions={"a": DIGIT | {"id": "#n"}}),
        draft(4, items={"id": "item", "$ref": "#/definitions/a"}, definitions={"a": DIGIT}),
        draft(7, items={"$ref": "#/d", "type": "string"}, d=DIGIT),
        draft(4, type="integer", const="a"),
        {"$ref": "#/components/schemas/A", "components": {"schemas": {"A": WORD}}},
        {"$ref": "#/$defs/a", "minimum": 1, "$defs": {"a": DIGIT}},
        {
            "$id": "http://a.test/root",
            "items": {"$ref": "inner"},
            "$defs": {"n": WORD, "a": {"$id": "inner", "$ref": "#/$defs/n", "$defs": {"n": DIGIT}}},
        },
        {"type": ["object", "integer"], "additionalProperties": {"$ref": "#", "maximum": 1}},
    ],
    ids=lambda value: str(value)[-60:],
)
def test_keywords_mean_what_the_schemas_own_draft_says(schema):
    checked, validator = matcher(MATCHERS, schema), jsonschema.validators.validator_for(schema)
    valid = list(filter(validator(schema).is_valid, VALUES))
    assert valid not in ([], VALUES)
    assert [each for each in VALUES if takes(checked, each)] == valid


def test_what_an_old_draft_would_ignore_is_kept_to_where_it_can_be():
    checked = matcher(MATCHERS, draft(7, items={"$ref": "#/d", "minimum": 2}, d=DIGIT))
    assert [each for each in (1, 2, 10) if takes(checked, [each])] == [2]


@pytest.mark.parametrize("value", ["a\x01\x7f", 2**64 - 1, 1e-7, {"\x00": [1.5, "é"]}])
def test_any_constant_can_be_written(value):
    checked = matcher(MATCHERS, {"const": value})
    assert [json.loads(each) for each in set(answers({"const": value}, 1))] == [value]
    assert not takes(checked, None)
