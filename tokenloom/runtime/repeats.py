"""Finds what no grammar can in a JSON answer: a repeated name, or a repeated item in a set."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = "// repeats "  # To llguidance, a comment.
_SORTED = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True)
_SCALAR = re.compile(rb'[^"{}\[\],: ]')
_PART = re.compile(rb'[^"\\{}\[\],: ]+|.', re.DOTALL)


class Place(NamedTuple):
    """What a schema asks of the object or array at some places in an answer. The root is first."""

    unique: bool  # Its items must differ.
    finite: bool  # Some start of a name or an item may have only repeats as its endings.
    named: dict[str, list[int]]  # The places within it, by name or by position.
    others: list[int]


def header(places: list[Place]) -> str:
    """The first line of a grammar whose answers could repeat themselves."""
    return f"{_HEADER}{json.dumps(places)}\n"


def places_of(grammar: str) -> list[Place]:
    if not grammar.startswith(_HEADER):
        return []
    return [Place(*each) for each in json.loads(grammar[len(_HEADER) : grammar.index("\n")])]


class _Open(NamedTuple):
    """An object or an array that is not yet closed."""

    outer: "_Open | None"
    places: list[Place]
    unique: bool
    in_set: bool  # It, or one around it, is unique.
    finite: bool  # It, or one around it.
    start: int  # Of its current name or item, in the cursor's text.
    key: bytes | int  # The last name, or in an array the position.
    naming: bool = False
    seen: frozenset[bytes] = frozenset()


class Cursor(NamedTuple):
    """A point in an answer that keeps to its grammar."""

    places: list[Place]
    inner: _Open | None = None
    text: bytes = b""  # Of the current name or outermost item, with one spelling for each value.
    scalar: bytes = b""  # A number, true, false or null under way, which is not in the text yet.
    quoted: bool = False
    escaped: bool = False

    @property
    def finite(self) -> bool:
        return self.inner is not None and self.inner.finite

    @property
    def in_set(self) -> bool:
        return self.inner is not None and self.inner.in_set

    def after(self, more: bytes) -> "Cursor | None":
        """None if that completes a repeat."""
        places, inner, text, scalar, quoted, escaped = self
        for part in _PART.findall(more):
            if not quoted and _SCALAR.match(part):
                scalar += part
                continue
            if not quoted and part == b" ":
                continue
            if inner and (inner.naming or inner.in_set):
                text += _respelled(scalar) + part
            scalar = b""
            if escaped or (quoted and part != b'"'):
                escaped = not escaped and part == b"\\"
            elif part == b'"':
                quoted = not quoted
                if inner and not quoted and (inner.naming or inner.unique):
                    if (value := text[inner.start :]) in inner.seen:
                        return None
                    if inner.naming:
                        inner = inner._replace(seen=inner.seen | {value}, key=value, naming=False)
            elif part in b"{[":
                text = text if inner and inner.in_set else b""
                inner = _opened(places, inner, part == b"{", len(text))
            elif inner and part != b":":
                seen = inner.seen
                if inner.unique and (item := text[inner.start : -1]):
                    if (ordered := _ordered(item)) in seen:
                        return None
                    seen |= {item, ordered}
                if part == b",":
                    text = text if inner.in_set else b""
                    key = inner.key + 1 if isinstance(inner.key, int) else inner.key
                    naming = isinstance(key, bytes)
                    inner = inner._replace(seen=seen, start=len(text), key=key, naming=naming)
                else:
                    inner = inner.outer
        return Cursor(places, inner, text, scalar, quoted, escaped)

    def endings(self) -> Iterator[bytes]:
        """The texts that would make a repeat of a name or an item that is under way."""
        each = self.inner
        while each and (each.naming or each.in_set):
            if each.naming or each.unique:
                so_far = self.text[each.start :]
                for start in {so_far + self.scalar, so_far + _respelled(self.scalar)}:
                    yield from (seen[len(start) :] for seen in each.seen if seen.startswith(start))
            each = each.outer


def _opened(table: list[Place], outer: _Open | None, is_object: bool, start: int) -> _Open:
    places = table[:1]
    if outer:
        key = json.loads(outer.key) if isinstance(outer.key, bytes) else str(outer.key)
        indices = {index for each in outer.places for index in each.named.get(key, each.others)}
        places = [table[index] for index in indices]
    unique = not is_object and any(each.unique for each in places)
    in_set = unique or bool(outer and outer.in_set)
    finite = any(each.finite for each in places) or bool(outer and outer.finite)
    return _Open(outer, places, unique, in_set, finite, start, b"" if is_object else 0, is_object)


def _respelled(scalar: bytes) -> bytes:
    """1.0 is the same item as 1. Of a number that is cut short, this gives the value so far."""
    if scalar.isalpha():
        return scalar
    if not (digits := scalar.rstrip(b".eE+-")):
        return b""
    number = json.loads(digits)
    return repr(int(number) if number % 1 == 0 else number).encode()


def _ordered(item: bytes) -> bytes:
    """Objects are equal whatever the order of their names."""
    if b"{" in item:
        with contextlib.suppress(RecursionError):
            return _SORTED.encode(json.loads(item)).encode()
    return item
