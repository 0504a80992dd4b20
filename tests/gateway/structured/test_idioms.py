"""Answers to the schemas that Pydantic writes parse with the models that it wrote them for."""

import datetime
import enum
import ipaddress
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import pydantic as pd
import pytest

from tests.support.formats import check_json, matcher, record
from tests.support.walks import MATCHERS, answers, takes


class Colour(enum.Enum):
    RED = "red"
    REDDISH = "reddish"
    GREEN = "green"


class Point(pd.BaseModel, frozen=True):
    x: pd.conint(ge=0, le=1)
    y: bool


class Cat(pd.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pd.BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool = True


FIELDS = [
    Annotated[Cat | Dog, pd.Field(discriminator="kind")],
    *(Decimal | int, int | Decimal, Decimal | bool),
    *(dict[key, int] for key in (Colour, Literal["a", "b"], Literal["a"], uuid.UUID)),
    dict[datetime.date, bool],
    dict[pd.constr(pattern="^[a-c]{1,2}$"), bool],
    dict[pd.constr(pattern="^a", max_length=3), bool],
    *(uuid.UUID, pd.UUID1, pd.UUID3, pd.UUID4, pd.UUID5, pd.UUID6, pd.UUID7, pd.UUID8),
    *(Path, bytes, pd.conbytes(max_length=3), pd.SecretStr, pd.SecretBytes),
    *(pd.Base64Bytes, pd.Base64UrlBytes, re.Pattern, Fraction),
    *(Decimal, Decimal | None, list[Decimal], dict[str, Decimal]),
    pd.condecimal(gt=0, le=5),
    pd.condecimal(ge=0, lt=100, multiple_of=Decimal("0.25")),
    *(pd.conint(gt=-3, lt=900, multiple_of=7), pd.confloat(gt=0, lt=1), pd.confloat(gt=0, le=0.5)),
    *(pd.PositiveFloat, pd.NegativeInt, pd.FiniteFloat, pd.StrictInt),
    *(pd.AnyUrl, pd.HttpUrl),
    *(pd.IPvAnyAddress, pd.IPvAnyInterface, pd.IPvAnyNetwork),
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
    *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
    *(datetime.date, datetime.time, datetime.datetime, pd.AwareDatetime, datetime.timedelta),
    *(set[int], set[str], frozenset[Colour], set[Point], pd.conset(Colour, min_length=3)),
    *(tuple[int, str], tuple[bool, ...], tuple[()]),
]


@pytest.mark.parametrize("annotation", FIELDS, ids=lambda each: str(each)[:40])
def test_a_field_parses(annotation):
    model = pd.create_model("Model", field=(annotation, ...))
    texts = answers(schema := model.model_json_schema())
    assert len(texts) >= 10
    for text in texts:
        check_json(schema, text)
        model.model_validate_json(text)


def test_the_keys_of_an_enum_come_in_any_order():
    checked = matcher(MATCHERS, pd.TypeAdapter(dict[Colour, int]).json_schema())
    assert takes(checked, {"green": 1, "reddish": 2, "red": 3})
    assert not takes(checked, {"blue": 1})


def test_a_decimal_keeps_to_the_pattern_that_some_releases_write():
    text = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d{0,2}0*$"}
    checked = matcher(MATCHERS, {"anyOf": [{"type": "number", "minimum": 1}, text]})
    assert [each for each in (1.25, 1.255, 0.5, "0.5") if takes(checked, each)] == [1.25]


def test_schemas_that_only_resemble_pydantics_are_not_narrowed():
    number, text = {"type": "number"}, {"type": "string"}
    for field in ({"anyOf": [number, text]}, {"anyOf": [text, number], "title": "A"}):
        assert takes(matcher(MATCHERS, record(a=field) | {"title": "Model"}), {"a": "wide"})
    assert takes(matcher(MATCHERS, {"patternProperties": {"^a": number}}), {"b": "c"})
