"""Which keywords of JSON Schema are enforced. Any that would not be is refused by name."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from tokenloom.runtime.errors import quoted
from tokenloom.runtime.grammars import GrammarError
from tokenloom_gateway.formats.strings import holds_unwritable

LARGEST_NUMBER = 2**53  # llguidance holds numbers as doubles.
BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # Inwards.

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_LISTED_SCHEMAS = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_ENFORCED = {
    *(*_ONE_SCHEMA, *_LISTED_SCHEMAS, *_NAMED_SCHEMAS, *BOUNDS),
    *("type", "const", "enum", "$ref", "$anchor", "multipleOf", "pattern", "format", "required"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_NOTES = {
    *("$schema", "$id", "$comment", "title", "description", "default", "example", "examples"),
    *("deprecated", "readOnly", "writeOnly", "discriminator"),
}

Schema = dict[str, Any] | bool


def is_note(keyword: str) -> bool:
    """Whether it says nothing about which answers are valid."""
    return keyword in _NOTES or (keyword.startswith("x-") and keyword != "x-guidance")


def subschemas(schema: Any, pointer: str = "#") -> Iterator[tuple[str, Schema]]:
    """The schema and all within it, each with its JSON Pointer."""
    if not isinstance(schema, dict | bool):
        raise GrammarError(f"the value at {quoted(pointer)} must be an object, true or false")
    yield pointer, schema
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        here = f"{pointer}/{keyword}"
        if keyword in _LISTED_SCHEMAS and isinstance(value, list):
            for index, each in enumerate(value):
                yield from subschemas(each, f"{here}/{index}")
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            for name, each in value.items():
                yield from subschemas(each, f"{here}/{name.replace('~', '~0').replace('/', '~1')}")
        elif keyword in _ONE_SCHEMA:
            yield from subschemas(value, here)
        elif keyword in _LISTED_SCHEMAS | _NAMED_SCHEMAS:
            kind = "a list" if keyword in _LISTED_SCHEMAS else "an object"
            raise GrammarError(f"{keyword} at {quoted(pointer)} must be {kind} of schemas")


def check_keywords(schema: dict[str, Any], pointer: str, draft: str) -> None:
    """`draft` is the root's $schema."""
    for keyword in schema:
        if problem := _problem(keyword, schema, pointer, draft):
            raise GrammarError(f"the keyword {quoted(keyword)} at {quoted(pointer)} {problem}")


def _problem(keyword: str, schema: dict[str, Any], pointer: str, draft: str) -> str | None:
    value, types = schema[keyword], schema.get("type", "string")
    match keyword:
        case "$id" | "$schema" if pointer != "#" and _has_reference(schema):
            return "would change what a $ref within it means; keep it to the root"
        case "format" if "string" not in (types if isinstance(types, list) else [types]):
            return "is enforced only on strings; give a number minimum and maximum instead"
        case "additionalItems" if not isinstance(schema.get("items"), list):
            return "has no effect unless items is a list"
        case "prefixItems" if isinstance(schema.get("items"), list):
            return "cannot stand beside a list of items"
        case "prefixItems" if "draft-0" in draft or "2019-09" in draft:
            return "is not in the draft that $schema names"
        case "minProperties" if _exceeds(value, 1) and value > len(_required(schema)):
            return "could be met by repeating a key; name the properties in required"
        case "const" | "enum" | "multipleOf" if _holds_huge_number(value):
            return "holds a number beyond 2^53, which would not be exact"
        case "const" | "enum" if holds_unwritable(value):
            return "holds a control character that needs a \\u escape, which answers do not use"
        case "required" if not isinstance(value, list):
            return "must be a list of names, beside the object's properties"
        case _ if keyword in BOUNDS and _holds_huge_number(value):
            outward = isinstance(value, int | float) and value * BOUNDS[keyword] < 0
            return None if outward else "leaves only numbers beyond 2^53"
    if keyword in _ENFORCED or is_note(keyword):
        return None
    meant = get_close_matches(keyword[:100], _ENFORCED | _NOTES, 1, 0.87)
    return "is not supported" + (f"; did you mean {meant[0]!r}?" if meant else "")


def _has_reference(schema: Schema) -> bool:
    return any(isinstance(each, dict) and "$ref" in each for _, each in subschemas(schema))


def _required(schema: dict[str, Any]) -> set[str]:
    names = schema.get("required")
    return set(map(str, names)) if isinstance(names, list) else set()


def _exceeds(value: Any, limit: int) -> bool:
    return isinstance(value, int | float) and abs(value) > limit


def _holds_huge_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_huge_number, value.values() if isinstance(value, dict) else value))
    return _exceeds(value, LARGEST_NUMBER)
