"""The base and the field types of request bodies, and their validation errors in OpenAI's shape."""

import functools
import json
import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag
from pydantic_core import ErrorDetails

from tokenloom.runtime.errors import quoted
from tokenloom_gateway.http.errors import HttpError, bad_value, missing, unsupported

T = TypeVar("T")
_KINDS = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "float_type": "a number",
    "string_type": "a string",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "an object",
}
# Kinds of content in the three chat APIs.
_MEDIA = ("image", "image_url", "input_image", "video_url", "input_audio", "file", "input_file")
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
YES, NO = Tag("\0yes"), Tag("\0no")  # The two sides of a union. See `when`.


class Body(pydantic.BaseModel):
    """A JSON object. A null is the same as no member, and an unknown member is refused."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid")
    INSTEAD: ClassVar[Mapping[str, str]] = {}  # For the names that other APIs give a member.

    @classmethod
    def read(cls, members: dict[str, Any]) -> Self:
        for name, own in cls.INSTEAD.items():
            if members.get(name) is not None:
                raise unsupported(name, f"; use {own}")
        try:
            return cls.model_validate(members)
        except pydantic.ValidationError as error:
            raise _refusal(error.errors(include_url=False)[0]) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, members: Any) -> Any:
        """It keeps only the first unknown member, since each would cost an error."""
        if not isinstance(members, dict):
            return members
        known = _member_names(cls)
        given = {name: value for name, value in members.items() if value is not None}
        if (unknown := next((name for name in given if name not in known), None)) is None:
            return given
        printable = unknown[:200].encode(errors="replace").decode()
        return {name: given[name] for name in known if name in given} | {printable: True}


class Item(Body):
    """Of a history, which clients send back with whatever ids and labels they have added."""

    model_config = pydantic.ConfigDict(extra="ignore")


@functools.cache
def _member_names(kind: type[Body]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}


class _UnsupportedError(ValueError):
    pass


def _refusal(error: ErrorDetails) -> HttpError:
    path = (f"[{at}]" if isinstance(at, int) else f".{at}" for at in error["loc"])
    param = "".join(part for part in path if not part.startswith(".\0"))[1:]
    value, context = error["input"], error.get("ctx", {})
    match error["type"]:
        case "missing":
            return missing(param)
        case "extra_forbidden":
            return unsupported(param)
        case "literal_error" if isinstance(value, str) and value in _MEDIA:
            return unsupported(param, f" as {quoted(value)}; a chat can hold only text")
        case "literal_error" if isinstance(value, str):
            return unsupported(param, f" as {quoted(value)}; use {context['expected']}")
        case "value_error" if isinstance(context["error"], _UnsupportedError):
            return unsupported(param, str(context["error"]))
        case "value_error":
            return bad_value(param, str(context["error"]))
        case "too_long":
            problem = f"has {len(value)} items; the limit is {context['max_length']}"
            return HttpError(400, f"{param} {problem}", param)
        case "greater_than_equal":
            least = f"be at least {context['ge']}" if context["ge"] else "not be negative"
            return bad_value(param, f"is {shown(value)}, and must {least}")
        case "less_than_equal":
            return bad_value(param, f"is {shown(value)}, and is too large")
    return bad_value(
        param, f"is {shown(value)}; it must be {_KINDS.get(error['type'], 'a string')}"
    )


def shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return _KINDS[f"{type(value).__name__}_type"]
    return quoted(value) if isinstance(value, str) else json.dumps(value)[:50]


def when(test: Callable[[Any], bool]) -> Discriminator:
    """Picks the YES or the NO side of a union, so that an error is about that side alone."""
    return Discriminator(lambda value: (YES if test(value) else NO).tag)


def has(name: str, wanted: str) -> Discriminator:
    return when(lambda value: isinstance(value, dict) and value.get(name) == wanted)


def by_type(default: str = "", /, **kinds: type[Body]) -> Any:
    """The union of the kinds, of which the member `type` picks one."""
    known: Any = Literal[*kinds]
    other = pydantic.create_model("Other", __base__=Item, type=known)  # Only to be refused.

    def tag(value: Any) -> str:
        kind = (value.get("type") or default) if isinstance(value, dict) else ""
        return f"\0{kind}" if isinstance(kind, str) and kind in kinds else "\0"

    sides = (Annotated[kind, Tag(f"\0{name}")] for name, kind in (kinds | {"": other}).items())
    return Annotated[functools.reduce(operator.or_, sides), Discriminator(tag)]


def only(*neutral: Any) -> AfterValidator:
    """For what is not supported, but which clients send with a value that asks for nothing."""

    def check(value: Any) -> Any:
        if value not in neutral:
            raise _UnsupportedError(f", except as {' or '.join(map(json.dumps, neutral))}")
        return value

    return AfterValidator(check)


def at_most(items: int) -> Any:
    return Field(max_length=items, fail_fast=True)


def _text(value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, which is not text") from None
    return value


def whole(value: Any) -> Any:
    """JSON does not tell 1.0 from 1."""
    return int(value) if type(value) is float and value.is_integer() else value


def _all_whole(values: Any) -> Any:
    """A million ids must not take a million calls, so it looks for a float first."""
    has_floats = isinstance(values, list) and float in set(map(type, values))
    return list(map(whole, values)) if has_floats else values


Text = Annotated[str, AfterValidator(_text)]
Integer = Annotated[int, BeforeValidator(whole)]
Uint32 = Annotated[int, Field(ge=0, le=2**32 - 1)]
Count = Annotated[Uint32, BeforeValidator(whole)]
Object = dict[Any, Any]
WHOLE = BeforeValidator(_all_whole)
IS_OBJECT = when(lambda value: isinstance(value, dict))
_IS_LIST = when(lambda value: isinstance(value, list))
TextOr = Annotated[Annotated[T, YES] | Annotated[Text, NO], _IS_LIST]  # T is a list's type.


def checked_json(name: str, value: Any, limit: int) -> str:
    """The value as JSON again, in the caller's order. One that is far too long is not written."""
    size, pending = 0, [value]
    while pending and size <= limit:
        match pending.pop():
            case dict(members):
                pending += *members, *members.values()
            case list(items):
                pending += items
            case str(text):
                size += len(text)
            case int(number):
                size += number.bit_length() // 4
        size += 1
    try:
        if size <= limit and len(text := _ENCODER.encode(value)) <= limit:
            return _text(text)
    except ValueError as error:
        raise bad_value(name, str(error)) from None
    except RecursionError:
        raise bad_value(name, "is nested too deeply") from None
    raise bad_value(name, f"is over the limit of {limit} bytes")
