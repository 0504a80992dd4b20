"""Masks what no grammar can in a JSON answer: a repeated name, or a repeated item in a set."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

_HEADER, _CALLS = "// repeats ", "// calls "  # To llguidance, comments.
_SORTED = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True)
_SCALAR = re.compile(rb'[^"{}\[\],: ]')
_PART = re.compile(rb'[^"\\{}\[\],: ]+|.', re.DOTALL)
if TYPE_CHECKING:
    from llguidance import LLMatcher

    from tokenloom.runtime.token_index import TokenIndex

_KEPT_CURSORS = 64  # A longer rollback reads the answer again.
_LONGEST_TOKEN = 64
_SEARCHED_POINTS = 1000  # For each mask. Past that, a token has the benefit of the doubt.


class Place(NamedTuple):
    """What a schema asks of the object or array at some places in an answer. The root is first."""

    unique: bool  # Its items must differ.
    finite: bool  # Some start of a name or an item may have only repeats as its endings.
    named: dict[str, list[int]]  # The places within it, by name or by position.
    others: list[int]


class Calls(NamedTuple):
    """For a text of tool calls, in which only the arguments are followed."""

    head: str  # A regex for what comes before them. Its last group is the tool's name.
    roots: dict[str, int]  # The place of each tool's arguments.


def header(places: list[Place], calls: Calls | None = None) -> str:
    """The first lines of a grammar whose answers could repeat themselves."""
    return f"{_HEADER}{json.dumps(places)}\n" + (f"{_CALLS}{json.dumps(calls)}\n" if calls else "")


def start_of(grammar: str) -> "Cursor | None":
    """None if the grammar's answers cannot repeat themselves."""
    if not grammar.startswith(_HEADER):
        return None
    first, second, _ = grammar.split("\n", 2)
    places = [Place(*each) for each in json.loads(first.removeprefix(_HEADER))]
    calls = Calls(*json.loads(second.removeprefix(_CALLS))) if second.startswith(_CALLS) else None
    return Cursor(places, calls)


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
    calls: Calls | None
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
        places, calls, inner, text, scalar, quoted, escaped = self
        for part in _PART.findall(more):
            if calls and not inner:  # The text is what has come since the last arguments.
                if part == b"{" and (head := re.search(calls.head.encode() + b"$", text)):
                    root = calls.roots[head[head.lastindex or 0].decode()]
                    inner, text = _opened(places, None, True, 0, root), b""
                else:
                    text += part.replace(b"\xff", b"")  # With which a control token begins.
                continue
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
        return Cursor(places, calls, inner, text, scalar, quoted, escaped)

    def endings(self) -> Iterator[bytes]:
        """The texts that would make a repeat of a name or an item that is under way."""
        each = self.inner
        while each and (each.naming or each.in_set):
            if each.naming or each.unique:
                so_far = self.text[each.start :]
                for start in {so_far + self.scalar, so_far + _respelled(self.scalar)}:
                    yield from (seen[len(start) :] for seen in each.seen if seen.startswith(start))
            each = each.outer


def _opened(
    table: list[Place], outer: _Open | None, is_object: bool, start: int, root: int = 0
) -> _Open:
    places = [table[root]]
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


class JsonTokens:
    """The tokens of a vocabulary that matter to JSON's structure."""

    def __init__(self, index: "TokenIndex"):
        self.index = index
        self.of_byte = {
            byte: tokens[0] for byte in range(256) if (tokens := index.spelling(bytes([byte])))
        }
        ends = re.compile(rb'[",\]}]|^ ?-?\.?\d?0*$')  # Zeros spell a number anew.
        ending = [token for token, text in enumerate(index.tokens) if ends.search(text)]

        def having(pattern: bytes) -> list[int]:
            return [token for token in ending if re.search(pattern, index.tokens[token])]

        # By whether they come within a string.
        self.ending_an_item = {False: ending, True: having(b'"')}
        self.starting_a_name = {False: having(b","), True: having(b'".*,')}
        self.holding_a_string = having(b', ?".*"')


class RepeatGuard:
    """Follows the tokens that a matcher has read."""

    def __init__(self, tokens: JsonTokens, start: Cursor):
        self._tokens = tokens
        self._spellings = tokens.index.tokens
        self._start = start
        self._cursors = [self._start]  # After each of the last tokens.

    def fork(self) -> "RepeatGuard":
        twin = copy(self)
        twin._cursors = self._cursors.copy()
        return twin

    def read(self, tokens: list[int]) -> int:
        """Stops before one that makes a repeat, and says how many it read."""
        for count, token in enumerate(tokens):
            if (cursor := self._cursors[-1].after(self._spellings[token])) is None:
                return count
            self._cursors.append(cursor)
            del self._cursors[:-_KEPT_CURSORS]
        return len(tokens)

    def roll_back(self, count: int, kept: list[int]) -> None:
        if count < len(self._cursors):
            del self._cursors[len(self._cursors) - count :]
        else:
            self._cursors = [self._start]
            self.read(kept)

    def banned(self, state: "LLMatcher", allowed: Callable[[int], bool]) -> Iterator[int]:
        """Of the tokens that the grammar allows in this state."""
        search = _Search(self._tokens, state)
        for token in sorted(filter(allowed, self._suspects())):
            cursor = self._cursors[-1].after(self._spellings[token])
            if cursor is None or not search.goes_on(cursor, [token]):
                yield token

    def _suspects(self) -> set[int]:
        cursor, index = self._cursors[-1], self._tokens.index
        suspects = set(self._tokens.holding_a_string)
        endings = set(filter(None, cursor.endings()))
        if not cursor.quoted:
            endings |= {b" " + ending for ending in endings}
        for ending in endings:
            if ending.endswith(b'"'):
                suspects.update(index.starting(ending))
        if cursor.finite:
            lists = self._tokens.ending_an_item if cursor.in_set else self._tokens.starting_a_name
            suspects.update(lists[cursor.quoted])
            sizes = range(1, _LONGEST_TOKEN)
            for start in {ending[:size] for ending in endings for size in sizes[: len(ending)]}:
                suspects.update(index.spelling(start))
        return suspects


class _Search:
    """Looks ahead through a grammar, byte by byte, for as long as the text could be a repeat."""

    def __init__(self, tokens: JsonTokens, state: "LLMatcher"):
        self._of_byte = tokens.of_byte
        self._state = state
        self._points_left = _SEARCHED_POINTS
        self._known: dict[object, bool] = {}

    def goes_on(self, cursor: Cursor, tokens: list[int]) -> bool:
        """Whether an answer without a repeat can follow these tokens, which lead to the cursor."""
        if _is_clear(cursor):
            return True
        # Many tokens end a value and lead to the same point before the next name.
        point = (cursor.inner and cursor.inner.seen, cursor.text, cursor.scalar)
        if point not in self._known:
            self._known[point] = self._searched(cursor, tokens)
        return self._known[point]

    def _searched(self, cursor: Cursor, tokens: list[int]) -> bool:
        points = [(cursor, tokens)]
        while points and self._points_left:
            self._points_left -= 1
            cursor, tokens = points.pop()
            for text in self._next_texts(tokens):
                if (later := cursor.after(text)) is None:
                    continue
                if _is_clear(later) or not self._of_byte.keys() >= set(text):
                    return True
                points.append((later, tokens + [self._of_byte[byte] for byte in text]))
        return bool(points)

    def _next_texts(self, tokens: list[int]) -> Iterator[bytes]:
        read = self._state.try_consume_tokens(tokens)
        forced = self._state.compute_ff_bytes()
        mask = b"" if forced else self._state.compute_bitmask()
        self._state.rollback(read)
        if forced:
            yield forced
            return
        for byte, token in self._of_byte.items():
            if mask[token // 8] >> token % 8 & 1:
                yield bytes([byte])


def _is_clear(cursor: Cursor) -> bool:
    return not cursor.finite or next(cursor.endings(), None) is None
