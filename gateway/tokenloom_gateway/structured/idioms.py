"""Constraints that Pydantic's models enforce but leave out of their schemas."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from tokenloom_gateway.structured.shapes import KINDS, NOTHING, Members, Shape

_DECIMAL_PATTERN = "^(?!^[-+.]*$)"  # How it starts, in the releases that write one.


def implied(schema: dict[str, Any], in_field: bool) -> Iterator[Shape]:
    """`in_field`: it describes a model's field, as a title shows, or a part of one."""
    match schema:
        case {"discriminator": {"propertyName": str(tag)}}:  # It is read even if it has a default.
            yield Shape(required=(tag,))
        case {"anyOf": list(choices)} if (text := _decimal_text(choices)) is not None:
            # A Decimal, whose bounds are stated only for the number.
            if not text and in_field:
                yield Shape(KINDS - {"string"})
            elif str(pattern := text.get("pattern")).startswith(_DECIMAL_PATTERN):
                yield Shape(KINDS - {"string"}, number_patterns=(f"^(?:{pattern})$",))
        case {"format": "uri", "minLength": 1, "maxLength": 2083}:  # An HttpUrl.
            yield Shape(patterns=(("^https?://", True),))
        case {"format": "binary"} if schema.keys() & {"minLength", "maxLength"}:  # Counts bytes.
            yield Shape(patterns=((r"^[\x00-\x7f]*$", True),))
        case {"patternProperties": dict(patterns), **rest} if len(patterns) == 1:
            # A dict whose keys have a pattern.
            if not rest.keys() & {"properties", "required", "additionalProperties"} and in_field:
                yield Shape(members=(Members({}, dict.fromkeys(patterns, ()), (NOTHING,)),))


def _decimal_text(choices: list[Any]) -> dict[str, Any] | None:
    """The keywords of a string that follows a number, if no other choice can be a string."""
    kinds = [each.get("type") if isinstance(each, dict) else None for each in choices]
    if sum(kind not in ("number", "integer", "boolean", "null") for kind in kinds) == 1:
        for at, pair in enumerate(pairwise(kinds), 1):
            if pair == ("number", "string"):
                return {name: value for name, value in choices[at].items() if name != "type"}
    return None
