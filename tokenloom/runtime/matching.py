"""Which tokens a grammar allows next."""

from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np

from tokenloom.runtime.grammars import DEAD_END, Grammars, reworded
from tokenloom.runtime.repeats import RepeatGuard, start_of

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher


def allows(mask: bytes | bytearray, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def shared_length(old: list[int], new: list[int]) -> int:
    """How many leading tokens they have in common."""
    if new[: len(old)] == old:
        return len(old)
    pairs = enumerate(zip(old, new, strict=False))
    return next((at for at, (one, other) in pairs if one != other), len(new))


def _words(tokens: int) -> int:
    return -(-tokens // 32)


class Matchers:
    """One model's matchers. When one needs its mask, all those expected are made side by side."""

    def __init__(self, grammars: Grammars, threads: int = 1):
        self.grammars = grammars
        self.expected: WeakSet[Matcher] = WeakSet()
        self._threads = threads
        self._executor: LLExecutor | None = None

    def make_expected(self) -> None:
        from llguidance import LLExecutor

        matchers = [matcher for matcher in self.expected if matcher.made is None]
        self.expected.clear()
        if min(len(matchers), self._threads) > 1:
            self._executor = self._executor or LLExecutor(self._threads)
            masks = np.zeros((len(matchers), _words(self.grammars.indexed_tokens)), np.uint32)
            places = [(matcher.state, row) for row, matcher in enumerate(matchers)]
            address, stride = masks.ctypes.data, masks.strides[0]
            self._executor.unsafe_compute_mask_ptr(places, address, stride, len(masks))
            for matcher, mask in zip(matchers, masks, strict=True):
                matcher.made = mask.tobytes()


class Matcher:
    """One row's place in a grammar. It rolls back or reads on to whichever tokens it is given.

    Any thread may prepare it and have it read tokens; only one may ask for a model's masks.
    """

    state: "LLMatcher"

    def __init__(self, matchers: Matchers, grammar: str):
        self.grammar = grammar
        self.made: bytes | None = None  # llguidance's mask for the tokens read.
        self._matchers = matchers
        self._end_tokens = matchers.grammars.end_tokens
        self._read: list[int] = []
        self._guard: RepeatGuard | None = None
        self._stuck = False

    def prepare(self) -> None:
        """Comes first, and may take seconds. Raises GrammarError."""
        grammars = self._matchers.grammars
        self.state = grammars.compiled(self.grammar).deep_copy()
        if start := start_of(self.grammar):
            self._guard = RepeatGuard(grammars.index().json_tokens, start)

    def fork(self) -> "Matcher":
        twin = Matcher(self._matchers, self.grammar)
        twin.state, twin._read = self.state.deep_copy(), self._read.copy()
        twin._guard = self._guard and self._guard.fork()
        return twin

    @property
    def problem(self) -> str | None:
        if self.state.is_error():
            return reworded(self.state.get_error())
        return DEAD_END if self._stuck else None

    def accepted(self, generated: list[int]) -> int:
        read = self._read
        if generated == read:
            return len(read)
        self.made, self._stuck = None, False
        if (shared := shared_length(read, generated)) < len(read):
            self.state.rollback(len(read) - shared)
            if self._guard:
                self._guard.roll_back(len(read) - shared, read[:shared])
            del read[shared:]
        new = list(takewhile(lambda token: token not in self._end_tokens, generated[len(read) :]))
        del new[self.state.try_consume_tokens(new) :]
        if self._guard and (fresh := self._guard.read(new)) < len(new):
            self.state.rollback(len(new) - fresh)
            del new[fresh:]
        read += new
        return len(read)

    def merged(self, generated: list[int]) -> list[int]:
        return []

    def expect(self, generated: list[int]) -> None:
        self.accepted(generated)
        self._matchers.expected.add(self)

    def mask(self, generated: list[int]) -> bytes:
        size = 4 * _words(self._matchers.grammars.vocab_size)
        if self.accepted(generated) < len(generated):
            return bytes(size)
        if self in self._matchers.expected:
            self._matchers.make_expected()
        self.made = self.made or self.state.compute_bitmask()
        mask = bytearray(self.made)
        if self._guard and not self.state.is_error():
            for token in self._guard.banned(self.state, partial(allows, self.made)):
                mask[token // 8] ^= 1 << token % 8
        if self.state.is_error():
            return bytes(size)
        del mask[size:]
        # llguidance knows only the first end token, and gives it for text that no token spells.
        whole = allows(self.made, min(self._end_tokens)) and self.state.is_accepting()
        for token in self._end_tokens:
            mask[token // 8] ^= (allows(mask, token) != whole) << token % 8
        self._stuck = mask == bytes(size)
        return bytes(mask)
