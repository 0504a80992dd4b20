"""Takes from a JSON answer's masks the tokens that make a repeat, or leave no way but one."""

import re
from collections.abc import Callable, Iterator
from copy import copy
from typing import TYPE_CHECKING

from tokenloom.runtime.repeats import Cursor, Place

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from tokenloom.runtime.token_index import TokenIndex

_KEPT_CURSORS = 64  # A longer rollback reads the answer again.
_LONGEST_TOKEN = 64
_SEARCHED_POINTS = 1000  # For each mask. Past that, a token has the benefit of the doubt.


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

    def __init__(self, tokens: JsonTokens, places: list[Place]):
        self._tokens = tokens
        self._spellings = tokens.index.tokens
        self._start = Cursor(places)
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
