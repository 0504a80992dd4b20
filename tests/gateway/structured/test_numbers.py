import json
import math
import random
from fractions import Fraction

import jsonschema
import pytest

from tests.support.formats import check_json, matcher
from tests.support.walks import MATCHERS, TOKENIZER, answers, takes_text

UNIT = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}


def stubborn_answers(schema):
    """From writers that take one digit, or any digit, whenever they can."""
    for digits in ("0", "9", "1", "0123456789"):
        texts = answers(schema, 5, [*map(TOKENIZER.token_to_id, digits)], bias=1)
        assert len(texts) == 5
        yield from texts


@pytest.mark.parametrize(
    "schema",
    [
        UNIT,
        {"type": "number"},
        {"type": "integer"},
        {"type": "integer", "minimum": 1},
        {"type": "number", "exclusiveMaximum": 0},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        {"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.3},
        {"type": "number", "exclusiveMinimum": 1e15, "exclusiveMaximum": 1e15 + 1},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1e-20},
        {"type": "number", "minimum": -1.7e308, "maximum": 1.7e308},
        {"type": "number", "not": {"type": "integer"}},
    ],
    ids=str,
)
def test_a_number_closes_and_keeps_its_bounds_as_a_double(schema):
    for text in stubborn_answers(schema):
        assert len(text) < 45
        assert math.isfinite(json.loads(text))
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("step", [3, 1000, 86400, 2**20, 0.01, 0.07, 0.25, 1e-12])
def test_a_multiple_closes(step):
    for text in stubborn_answers({"type": "number", "multipleOf": step, "exclusiveMinimum": 0}):
        assert len(text) < 20
        assert Fraction(text) > 0 == Fraction(text) % Fraction(str(step))


@pytest.mark.parametrize("name", ["time", "date-time", "duration"])
def test_the_digits_of_a_format_close(name):
    for text in stubborn_answers(schema := {"type": "string", "format": name}):
        assert len(text) < 50
        check_json(schema, text)


def test_a_range_allows_just_its_numbers_however_many_zeros_end_them():
    chance = random.Random(0)

    def number():
        places = chance.randint(0, 3)
        return f"{chance.choice([2, 20, 2000]) * (chance.random() - 0.4):.{places}f}"

    for _ in range(40):
        low, high = sorted((number(), number()), key=float)
        lower = chance.choice(["minimum", "exclusiveMinimum"])
        upper = chance.choice(["maximum", "exclusiveMaximum"])
        schema = {lower: float(low), upper: float(high)}
        checked, validator = matcher(MATCHERS, schema), jsonschema.Draft202012Validator(schema)
        texts = [low, high, *(number() for _ in range(20))]
        texts += [each + ("" if "." in each else ".") + end for each in texts for end in "019"]
        texts += [low[:-1].rstrip(".-") or "0", high[:-1].rstrip(".-") or "0"]
        for text in texts:
            if float(text) or not text.startswith("-"):
                assert takes_text(checked, text) == validator.is_valid(float(text)), (schema, text)


@pytest.mark.parametrize("text", ["6.02e23", "-0.30000000000000004", "9223372036854775807", "1E-7"])
def test_ordinary_numbers_are_allowed(text):
    assert takes_text(matcher(MATCHERS, {"type": "number"}), text)
