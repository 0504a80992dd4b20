"""Parses a schema's keywords into formulas. An unknown keyword is an annotation, and ignored."""

import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from tokenloom.runtime.errors import quoted
from tokenloom.runtime.grammars import GrammarError
from tokenloom_gateway.structured import idioms, patterns, shapes
from tokenloom_gateway.structured.numbers import LARGEST_BOUND, PLACES
from tokenloom_gateway.structured.references import Document, Located
from tokenloom_gateway.structured.shapes import AnyOf, Formula, Goal, Narrowing, Not, Shape, Span
from tokenloom_gateway.structured.string_formats import FORMATS

_LATEST = 2020
# The drafts in which a keyword means something, for those that came or went.
_DRAFTS = {
    **dict.fromkeys(("const", "contains", "propertyNames"), range(6, _LATEST + 1)),
    "if": range(7, _LATEST + 1),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), range(2019, _LATEST + 1)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), range(2019, _LATEST + 1)),
    "prefixItems": range(_LATEST, _LATEST + 1),
    "dependencies": range(8),
}
_UNSUPPORTED = {"$dynamicRef", "$recursiveRef"}
_UNSUPPORTED_IN_DRAFT_3 = {"extends", "disallow", "divisibleBy"}
_APPLIED_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
_MEMBERS = ("properties", "patternProperties", "additionalProperties")
_TYPES = {
    **{name: {name} for name in ("null", "integer", "string", "array", "object")},
    "boolean": {"true", "false"},
    "number": set(shapes.NUMBERS),
}
_LARGEST_COUNT = 2**31 - 2  # llguidance counts repeats in 32 bits.
_OBJECT = frozenset({"object"})


class _KeywordError(Exception):
    """Its message follows "the keyword K at POINTER"."""


def read(root: Any) -> shapes.Node:
    """Parses only what is reachable from the root. Raises GrammarError."""
    return _SchemaParser(root).read()


class _SchemaParser:
    def __init__(self, root: Any):
        named = str(root.get("$schema", "")) if isinstance(root, dict) else ""
        draft = re.search(r"json-schema\.org/draft[-/](\d+)", named)
        self._draft = int(draft[1]) if draft else _LATEST
        self._document = Document(root, self._draft)
        self._nodes: dict[tuple[int, str], shapes.Node] = {}
        self._queue: list[tuple[Located, shapes.Node, bool]] = []
        self._in_field = False  # Of the schema that is being read.

    def read(self) -> shapes.Node:
        root = self._node(self._document.root)
        for here, node, titled in self._queue:
            if isinstance(here.value, bool):
                node.parts = [] if here.value else [shapes.NOTHING]
            elif isinstance(here.value, dict):
                self._in_field = titled or "title" in here.value
                node.parts = self._parts(here)
            else:
                where = quoted(here.pointer)
                raise GrammarError(f"the value at {where} must be an object, true or false")
        return root

    def _node(self, located: Located, titled: bool = False) -> shapes.Node:
        if (key := (id(located.value), located.pointer)) not in self._nodes:
            self._nodes[key] = node = shapes.Node(located.pointer)
            self._queue.append((located, node, titled))
        return self._nodes[key]

    def _goal(self, here: Located, keyword: str, *key: str | int) -> Goal:
        if keyword not in here.value:
            return ()
        located = self._document.child(here, keyword)
        located = self._document.child(located, *key) if key else located
        if located.value is True or located.value == {}:
            return ()
        return (self._node(located, self._in_field and keyword != "properties"),)

    def _listed(self, here: Located, keyword: str) -> list[Goal]:
        count = len(_checked(here.value[keyword], list, "a list of schemas"))
        return [self._goal(here, keyword, index) for index in range(count)]

    def _named(self, here: Located, keyword: str) -> dict[str, Goal]:
        if not isinstance(names := here.value.get(keyword, {}), dict):
            raise GrammarError(f"{keyword} at {quoted(here.pointer)} must be an object of schemas")
        return {name: self._goal(here, keyword, name) for name in names}

    def _parts(self, here: Located) -> list[Formula]:
        """Also enforces a keyword that the schema's draft ignores, unless no value is left."""
        parts: list[Formula] = []
        for keyword in here.value:
            try:
                found = tuple(self._formulas(here, keyword))
            except (_KeywordError, GrammarError) as error:
                problem = (
                    error if isinstance(error, _KeywordError) else f"cannot be kept to: {error}"
                )
                where = f"the keyword {quoted(keyword)} at {quoted(here.pointer)}"
                raise GrammarError(f"{where} {problem}") from None
            beside_ref = self._draft <= 7 and "$ref" in here.value and keyword != "$ref"
            if found and (beside_ref or self._draft not in _DRAFTS.get(keyword, [self._draft])):
                found = (Narrowing(found, optional=True),)
            parts += found
        implied = idioms.implied(here.value, self._in_field)
        return [*parts, *(Narrowing((shape,), optional=True) for shape in implied)]

    def _formulas(self, here: Located, keyword: str) -> Iterator[Formula]:
        value = here.value[keyword]
        if keyword in _UNSUPPORTED or (self._draft == 3 and keyword in _UNSUPPORTED_IN_DRAFT_3):
            raise _KeywordError("is not supported")
        if keyword.startswith("unevaluated") and here.value.keys() & _APPLIED_IN_PLACE:
            if keyword in _DRAFTS and value is not True:
                raise _KeywordError(
                    "is not supported beside $ref, allOf, anyOf, oneOf or conditions"
                )
        elif keyword == "unevaluatedItems" and "contains" in here.value and value is not True:
            raise _KeywordError("is not supported beside contains")
        elif keyword in _OF_VALUE:
            yield _OF_VALUE[keyword](value)
        else:
            yield from _bounds(here.value, keyword)
            yield from self._in_place(here, keyword)
            yield from self._of_arrays(here, keyword)
            yield from self._of_objects(here, keyword)

    def _in_place(self, here: Located, keyword: str) -> Iterator[Formula]:
        value = here.value[keyword]
        match keyword:
            case "$ref":
                try:
                    yield self._node(self._document.target(_checked(value, str, "a string"), here))
                except LookupError as error:
                    raise _KeywordError(f"has {quoted(value)}, which {error}") from None
            case "allOf":
                yield from (node for goal in self._listed(here, keyword) for node in goal)
            case "anyOf" | "oneOf":
                yield AnyOf(self._listed(here, keyword), exactly_one=keyword == "oneOf")
            case "not":
                yield Not(self._goal(here, keyword))
            case "if" if here.value.keys() & {"then", "else"}:
                test, then, otherwise = (self._goal(here, each) for each in ("if", "then", "else"))
                yield Narrowing((AnyOf([(*test, *then), (Not(test), *otherwise)]),))
            case "format" if isinstance(value, str) and value in FORMATS:
                yield Narrowing((Shape(patterns=((FORMATS[value], True),)),), optional=True)

    def _of_arrays(self, here: Located, keyword: str) -> Iterator[Formula]:
        schema = here.value
        match keyword:
            case "prefixItems":
                yield Shape(prefix=tuple(self._listed(here, keyword)))
            case "items" if isinstance(schema["items"], list):
                prefix = tuple(self._listed(here, keyword))
                yield Shape(prefix=prefix, items=self._goal(here, "additionalItems"))
            case "items" | "unevaluatedItems" if keyword == "items" or "items" not in schema:
                skipped = schema.get("prefixItems") if self._draft == _LATEST else None
                prefix = ((),) * len(skipped) if isinstance(skipped, list) else ()
                yield Shape(prefix=prefix, items=self._goal(here, keyword))
            case "unevaluatedItems" if isinstance(schema["items"], list):
                yield Shape(prefix=((),) * len(schema["items"]), items=self._goal(here, keyword))
            case "contains":  # Satisfied by making the first items match.
                goal, least = self._goal(here, keyword), _count(schema.get("minContains", 1))
                least = max(least, self._draft < 2019)
                if least > min(_count(schema.get("maxContains", least)), 1000):
                    raise _KeywordError("has a minContains above its maxContains, or above 1000")
                rest: Goal = (Not(goal),) if "maxContains" in schema else ()
                yield Narrowing(
                    (Shape(prefix=(goal,) * least, items=rest, item_count=Span(least)),)
                )

    def _of_objects(self, here: Located, keyword: str) -> Iterator[Formula]:
        schema = here.value
        match keyword:
            case "properties" | "patternProperties" | "additionalProperties":
                if keyword == next(each for each in schema if each in _MEMBERS):
                    yield self._members(here, "additionalProperties")
            case "unevaluatedProperties" if "additionalProperties" not in schema:
                yield self._members(here, keyword)
            case "propertyNames":
                yield Shape(names=self._goal(here, keyword))
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for name, needs in _checked(schema[keyword], dict, "an object").items():
                    if isinstance(needs, list | str):
                        goal: Goal = (_required([needs] if isinstance(needs, str) else needs),)
                    else:
                        goal = self._goal(here, keyword, name)
                    present = Shape(_OBJECT, required=(name,))
                    yield Narrowing((AnyOf([(shapes.lacking_property(name),), (present, *goal)]),))

    def _members(self, here: Located, others: str) -> Shape:
        named, patterned = self._named(here, "properties"), self._named(here, "patternProperties")
        for pattern in patterned:
            _pattern(pattern)
        return Shape(members=(shapes.Members(named, patterned, self._goal(here, others)),))


def _checked(value: Any, expected: type, words: str) -> Any:
    if not isinstance(value, expected):
        raise _KeywordError(f"must be {words}")
    return value


def _number(value: Any) -> Fraction:
    if type(value) not in (int, float):
        raise _KeywordError("must be a number")
    return Fraction(repr(value))


def _count(value: Any) -> int:
    if type(value) not in (int, float) or value < 0 or value % 1:
        raise _KeywordError("must be a whole number, 0 or more")
    return min(int(value), _LARGEST_COUNT)


def _bounds(schema: dict[str, Any], keyword: str) -> Iterator[Shape]:
    if keyword not in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        return
    inward = 1 if keyword.endswith("inimum") else -1
    exclusive = keyword.startswith("exclusive")
    if exclusive and isinstance(schema[keyword], bool):  # Draft 4: read with its bound, below.
        return
    if (value := _number(schema[keyword])) * inward > LARGEST_BOUND:
        raise _KeywordError("leaves only numbers beyond 2^53")
    exclusive |= schema.get(f"exclusive{keyword.title()}") is True
    bound = shapes.Bound(value, inward * exclusive)
    yield Shape(low=bound) if inward > 0 else Shape(high=bound)


def _step(value: Any) -> Shape:
    if (step := _number(value)) <= 0:
        raise _KeywordError("must be above 0")
    if (step * 10**PLACES).denominator > 1:
        raise _KeywordError(f"has more than {PLACES} decimal places")
    return Shape(step=step)


def _types(value: Any) -> Shape:
    names = value if isinstance(value, list) else [value]
    for name in names:
        if not isinstance(name, str) or name not in _TYPES:
            raise _KeywordError(f"has {quoted(str(name))}, which is not one of {', '.join(_TYPES)}")
    return Shape(shapes.KINDS & {kind for name in names for kind in _TYPES[name]})


def _pattern(value: Any) -> Shape:
    patterns.terminal(
        _checked(value, str, "a string"), patterns.Strictness.CERTAIN
    )  # To refuse it here.
    return Shape(patterns=((value, True),))


def _required(value: Any) -> Shape:
    if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        raise _KeywordError("must be a list of names, beside the object's properties")
    return Shape(required=tuple(dict.fromkeys(value)))


def _one_of(values: list[Any]) -> Formula:
    scalars, kinds, containers = set(), set(), []
    for value in values:
        if isinstance(value, list):
            prefix = tuple((_one_of([each]),) for each in value)
            count = Span(len(value), len(value))
            containers.append(Shape(frozenset({"array"}), prefix=prefix, item_count=count))
        elif isinstance(value, dict):
            named: dict[str, Goal] = {name: (_one_of([each]),) for name, each in value.items()}
            members = shapes.Members(named, {}, (shapes.NOTHING,))
            containers.append(Shape(_OBJECT, members=(members,), required=tuple(value)))
        elif value is None or isinstance(value, bool):
            kinds.add({None: "null", True: "true", False: "false"}[value])
        else:
            scalars.add(scalar := value if isinstance(value, str) else _number(value))
            kinds.add(shapes.kind_of(scalar))
    plain = Shape(frozenset(kinds), frozenset(scalars))
    return AnyOf([(each,) for each in (plain, *containers)]) if containers else plain


_OF_VALUE: dict[str, Callable[[Any], Formula]] = {
    "type": _types,
    "const": lambda value: _one_of([value]),
    "enum": lambda value: _one_of(_checked(value, list, "a list")),
    "multipleOf": _step,
    "pattern": _pattern,
    "minLength": lambda value: Shape(length=Span(_count(value))),
    "maxLength": lambda value: Shape(length=Span(0, _count(value))),
    "minItems": lambda value: Shape(item_count=Span(_count(value))),
    "maxItems": lambda value: Shape(item_count=Span(0, _count(value))),
    "uniqueItems": lambda value: Shape(unique=_checked(value, bool, "true or false")),
    "required": _required,
    "minProperties": lambda value: Shape(member_count=Span(_count(value))),
    "maxProperties": lambda value: Shape(member_count=Span(0, _count(value))),
}
