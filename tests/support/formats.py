"""Schemas and regexes of every supported kind, and the judges of answers to them."""

import json
import re
from decimal import Decimal

import jsonschema

from tokenloom.runtime.grammars import Grammars
from tokenloom.runtime.matching import Matcher, Matchers
from tokenloom_gateway.structured.translation import regex_grammar, schema_grammar

END = 2  # Of the tiny models.
WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


PERSON = record(name=WORD, age=DIGIT, pets={"type": "array", "items": WORD, "maxItems": 2})
SCHEMAS = {
    "person": PERSON,
    "anything": {},
    "true": True,
    "any object": {"type": "object"},
    "string": {"type": "string", "minLength": 2, "maxLength": 5},
    "pattern": {"type": "string", "pattern": r"^[A-Z]\w{1,3}-\d{2}$"},
    "pattern with escapes": {"type": "string", "pattern": r'^["\\\n/é]{3}$'},
    "unanchored pattern": {"type": "string", "pattern": "cat", "maxLength": 7},
    "formats": record(**{name: {"format": name, "type": "string"} for name in ("uuid", "ipv4")}),
    "integer": {"type": "integer", "exclusiveMinimum": -37, "maximum": 1205, "multipleOf": 7},
    "int64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "number": {"type": "number", "minimum": -0.5, "exclusiveMaximum": 2.25},
    "cents": {"type": "number", "exclusiveMinimum": 0, "maximum": 3, "multipleOf": 0.01},
    "enum": {"enum": ["日本語", 'a "b"\n', "\b", "</s>", 1.5, None, {"a": [True]}]},
    "types": {"type": ["null", "boolean", "string"], "maxLength": 1},
    "tuple": {"type": "array", "prefixItems": [DIGIT, WORD], "items": False, "minItems": 1},
    "draft 7 tuple": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"$ref": "#/definitions/a~1b%20c"}],
        "additionalItems": {"type": "null"},
        "definitions": {"a/b c": DIGIT},
    },
    "draft 4 bounds": DIGIT
    | {"$schema": "http://json-schema.org/draft-04/schema#", "exclusiveMinimum": True},
    "optional": {**record(a=DIGIT, b=WORD, c={"const": 3}), "required": ["b"]},
    "open": {"type": "object", "properties": {"a": DIGIT}, "additionalProperties": WORD},
    "map": record() | {"patternProperties": {"^[a-c]$": DIGIT}, "minProperties": 1},
    "keywords as names": record(format=DIGIT, title=WORD, **{"not": DIGIT, "$ref": DIGIT}),
    "all of": {"allOf": [DIGIT, {"multipleOf": 2}, {"minimum": 3}]},
    "any of": {"anyOf": [DIGIT, PERSON, {"type": "null"}]},
    "anchor": {"$ref": "#digit", "$defs": {"a": DIGIT | {"$anchor": "digit"}}, "minimum": 5},
    "recursive": record(value=DIGIT, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "tagged union": {
        "$ref": "#/$defs/Tree",
        "$defs": {
            "Tree": {
                "oneOf": [{"$ref": "#/$defs/Leaf"}, {"$ref": "#/$defs/Node"}],
                "discriminator": {"propertyName": "kind"},
            },
            "Leaf": record(kind={"const": "leaf", "title": "Kind", "type": "string"}),
            "Node": record(kind={"const": "node"}, child={"$ref": "#/$defs/Tree"}),
        },
    },
    "notes": DIGIT | {"$id": "urn:a", "default": {"not": 1}, "deprecated": True, "x-unit": "m"},
}
REGEXES = [
    "yes|no|maybe",
    r"^\d{3}-\d{2,4}$",
    " (the|a) (cat|dog)",
    r"[\w-]{1,5}/[^\n]{2}\n",
    "(?i)naïve [🙈日]+",
    "a?",
    r"\\+",
]


def check_json(schema, text):
    """Numbers are read as decimals, since doubles would round."""
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    validator = jsonschema.validators.validator_for(exact)
    answer = json.loads(text, parse_float=Decimal)
    validator(exact, format_checker=validator.FORMAT_CHECKER).validate(answer)


def check_regex(regex, text):
    assert re.fullmatch(regex, text), (regex, text)


def tiny_matchers(tokenizer, vocab_size=403, end_tokens=(END,)):
    return Matchers(Grammars(tokenizer.to_str, vocab_size, end_tokens), threads=2)


def matcher(matchers, format):
    """`format` is a regex or a schema."""
    text = regex_grammar(format) if isinstance(format, str) else schema_grammar(json.dumps(format))
    made = Matcher(matchers, text)
    made.prepare()
    return made
