"""Schemas put together at random from every keyword, with jsonschema as the judge."""

import json
import random

import jsonschema
import pytest

from tests.support.formats import DIGIT, check_json, matcher, record
from tests.support.walks import MATCHERS, answers, takes
from tokenloom.runtime.grammars import GrammarError

VALUES = [None, True, False, 0, 1, 2, -3, 1.5, "", "a", "ab", "b1", [], [1], {}, {"a": 1}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "^[ab]+$", r"\d", r"^\w*$", r"\W", "^(?!a)"]


def random_schema(chance, depth):
    def inner():
        return random_schema(chance, depth - 1)

    def some(choices):
        return chance.sample(choices, chance.randint(1, 2))

    if chance.random() < 0.08:
        return chance.random() < 0.6
    makers = {
        "type": lambda: some(TYPES),
        "const": lambda: chance.choice(VALUES),
        "enum": lambda: chance.sample(VALUES, 4),
        "pattern": lambda: chance.choice(PATTERNS),
        "multipleOf": lambda: chance.choice([2, 3, 0.5]),
        "required": lambda: some("abc"),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {chance.choice("abc"): some("abc")},
    }
    for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        makers[keyword] = lambda: chance.choice([-3, 0, 0.5, 1, 2])
    for counted in ("Length", "Items", "Properties"):
        makers |= dict.fromkeys((f"min{counted}", f"max{counted}"), lambda: chance.randint(0, 3))
    if depth:
        for keyword in ("not", "if", "items", "contains", "additionalProperties", "propertyNames"):
            makers[keyword] = inner
        for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
            makers[keyword] = lambda: [inner(), inner()]
        makers["properties"] = lambda: {name: inner() for name in some("abc")}
        makers["patternProperties"] = lambda: {pattern: inner() for pattern in some(PATTERNS)}
        makers["dependentSchemas"] = lambda: {chance.choice("abc"): inner()}
    schema = {name: makers[name]() for name in chance.sample(list(makers), chance.randint(1, 4))}
    if "if" in schema:
        schema |= {keyword: inner() for keyword in some(["then", "else"])}
    return schema


def check_random_schema(seed):
    """Returns whether it was accepted."""
    chance = random.Random(seed)
    schema = {chance.choice(["oneOf", "allOf"]): [random_schema(chance, 2) for _ in range(2)]}
    try:
        checked = matcher(MATCHERS, schema)
    except GrammarError:
        return False
    validator = jsonschema.Draft202012Validator(schema)
    for value in [*VALUES, *([each, each] for each in VALUES), *({"b": each} for each in VALUES)]:
        assert validator.is_valid(value) or not takes(checked, value), (schema, value)
    for text in answers(schema, 4, bias=0.5):
        assert validator.is_valid(json.loads(text)), (schema, text)
    return True


def test_no_combination_of_keywords_gives_an_invalid_answer():
    assert sum(map(check_random_schema, range(150))) > 120


def objects(*texts):
    return [dict.fromkeys(names, 1) for names in texts]


OBJECTS = objects("", "a", "b", "c", "ab", "ac", "bc", "abc")
OPTIONAL = record(a=DIGIT, b=DIGIT, c=DIGIT) | {"required": []}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (OPTIONAL | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, OBJECTS),
        (OPTIONAL | {"not": {"required": ["a", "b"]}}, OBJECTS),
        (OPTIONAL | {"dependentRequired": {"a": ["c"]}}, OBJECTS),
        (OPTIONAL | {"dependentSchemas": {"b": {"maxProperties": 1}}}, OBJECTS),
        (OPTIONAL | {"if": {"required": ["a"]}, "else": {"required": ["b"]}}, OBJECTS),
        (OPTIONAL | {"propertyNames": {"pattern": "[ab]"}}, OBJECTS),
        *(
            (base | {"minProperties": least, "maxProperties": most}, OBJECTS)
            for base in (OPTIONAL, {"properties": {"a": DIGIT}}, {"required": ["a"]})
            for least, most in ((0, 1), (1, 2), (2, 2), (2, 9))
        ),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, OBJECTS),
        ({"patternProperties": {"[ab]": {"minimum": 1}, "[bc]": DIGIT, "c": False}}, OBJECTS),
        ({"oneOf": [{"type": "integer"}, {"minimum": 1, "type": "number"}]}, VALUES),
        ({"oneOf": [{"maxLength": 1}, {"pattern": "a"}]}, VALUES),
        ({"not": {"enum": [1, "a", None, True]}}, VALUES),
        ({"not": {"not": {"type": "string"}}}, VALUES),
        ({"contains": {"const": 1}}, VALUES),
        ({"enum": VALUES, "pattern": "^a", "minimum": 1, "minItems": 1}, VALUES),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_just_the_valid_values_are_allowed(schema, values):
    checked, validator = matcher(MATCHERS, schema), jsonschema.Draft202012Validator(schema)
    valid = [each for each in values if validator.is_valid(each)]
    assert valid not in ([], values)
    assert [each for each in values if takes(checked, each)] == valid


def test_a_long_list_of_tagged_choices_compiles():
    words = {"oneOf": [{"const": f"w{n}", "title": "W"} for n in range(3000)]}
    records = {"oneOf": [record(kind={"const": n}, size=DIGIT) for n in range(600)]}
    assert takes(matcher(MATCHERS, words), "w2999")
    assert takes(matcher(MATCHERS, records), {"kind": 599, "size": 1})


def test_choices_that_multiply_without_end_are_refused_by_their_place():
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    with pytest.raises(GrammarError, match="'#/items', it allows too many combinations"):
        matcher(MATCHERS, {"items": {"allOf": choices}})


def test_a_choice_that_could_never_be_finished_is_never_begun():
    schema = {
        "properties": {"endless": {"$ref": "#/$defs/a"}, "empty": DIGIT | {"minimum": 10}},
        "additionalProperties": False,
        "type": "object",
        "$defs": {"a": record(next={"$ref": "#/$defs/a"})},
    }
    assert set(answers(schema)) == {"{}"}
    check_json(schema, "{}")
