"""Drafts from a cheaper model: the served model's predictor or rounded copy, or a smaller one."""

from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenloom_model.cache.layout import CacheLayout
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.cache.state import Blocks, Segment
from tokenloom_model.cache.table import ints
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.runners.metered import MeteredRunner
from tokenloom_model.scheduling.plan import Chunk, Step
from tokenloom_model.scheduling.queries import Choice, Query
from tokenloom_model.scheduling.rows import Row


@dataclass(frozen=True, slots=True)
class Draft:
    """Guesses are appended to `sequence`: a copy of the row's, with the blocks for them."""

    row: SingleRow
    query: Query  # For the row's next token.
    sequence: Sequence
    known: int  # How many of the tokens are not guesses.
    length: int  # The most guesses to make.
    # With recurrent layers: the row's segment for its last token, and spare blocks as its log.
    state: Segment | None = None

    @property
    def guesses(self) -> int:
        return len(self.sequence.tokens) - self.known

    def holds(self, choices: list[Choice]) -> bool:
        """Whether the last of the choices so far is the token that was guessed."""
        tokens, length = self.sequence.tokens, self.known + len(choices)
        return bool(choices) and length <= len(tokens) and choices[-1].token == tokens[length - 1]

    def query_after(self, guess: int) -> Query:
        query = self.row.query(self.sequence.up_to(self.known + guess + 1))
        assert query
        return query


class _Place(NamedTuple):
    """A draft's tokens in a drafter's cache."""

    draft: Draft
    sequence: Sequence
    states: tuple[Blocks, ...] = ()  # Before its first step, and after each. The last stays.

    def chunk(self, end: int, query: Query | None) -> Chunk:
        chunk = Chunk.of(self.draft.row, self.sequence, end, query)
        if not self.states:
            return chunk
        last = len(self.states) - 1
        source, target = (self.states[min(self.draft.guesses + n, last)] for n in (0, 1))
        return chunk._replace(states=(Segment(end, source, target),))


class Drafter(ABC):
    def __init__(self, runner: MeteredRunner):
        self.cost = runner.cost
        self._runner = runner

    @abstractmethod
    def reach(self, row: SingleRow) -> int:
        """The most tokens that it can draft for the row."""

    @abstractmethod
    def lag(self, row: Row) -> int:
        """How many of the row's tokens before the last it would first have to read."""

    @abstractmethod
    def write(self, drafts: list[Draft], catch_up: int) -> None:
        """Makes the guesses. It reads at most `catch_up` older tokens, so a draft may get none."""

    @abstractmethod
    def keep_only(self, rows: Container[Row]) -> None:
        """Frees what it holds for any other row."""

    def _guess(self, places: list[_Place]) -> None:
        while places:
            chunks = [each.chunk(len(each.sequence.tokens), _query(each.draft)) for each in places]
            going_on = []
            for each, output in zip(places, self._runner.run(Step(chunks)), strict=True):
                draft, place, _ = each
                place.computed = len(place.tokens)
                if output.choices and not draft.row.ends_at(token := output.choices[0].token):
                    place.tokens.append(token)
                    if len(place.tokens) < draft.known + draft.length:
                        going_on.append(each)
            places = going_on


def _query(draft: Draft) -> Query:
    if not draft.guesses:
        return replace(draft.query, alternatives=None)
    return draft.row.draft_query(draft.sequence)


class CopyDrafter(Drafter):
    """Works in the served model's cache. The step that checks a draft overwrites all it wrote."""

    def reach(self, row: SingleRow) -> int:
        return row.draft_room

    def lag(self, row: Row) -> int:
        return 0

    def write(self, drafts: list[Draft], catch_up: int) -> None:
        places = [
            _Place(
                draft, draft.sequence, (state.source, state.log) if (state := draft.state) else ()
            )
            for draft in drafts
        ]
        self._guess(places)

    def keep_only(self, rows: Container[Row]) -> None:
        pass  # It holds nothing.


@dataclass(slots=True)
class _Mirror:
    """A row's place in a draft model's cache."""

    place: Sequence
    known: int  # The tokens after this many were guesses.
    states: tuple[list[int], ...]  # With recurrent layers: that of the known tokens, and a spare.


class DraftModel(Drafter):
    """Has a cache of its own, which is brought up to date only for rows that it drafts for."""

    def __init__(self, runner: MeteredRunner, blocks: int, context: int, layout: CacheLayout):
        super().__init__(runner)
        self._pool = BlockPool(blocks)
        self._layout = layout.without_windows  # A wrong guess takes a sequence back.
        self._context = min(context, layout.rescale_after or context)
        self._mirrors: dict[Row, _Mirror] = {}

    def reach(self, row: SingleRow) -> int:
        room = min(self._context, self._room(row))
        # The last guess is never computed, so it needs no place.
        return max(0, room + 1 - len(row.sequences[0].tokens))

    def lag(self, row: Row) -> int:
        return len(row.sequences[0].tokens) - 1 - self._valid(row)

    def write(self, drafts: list[Draft], catch_up: int) -> None:
        places, behind = [], []
        for draft in drafts:
            needed = draft.known + draft.length - 1
            if self._room(draft.row) < needed:
                continue
            place, states = self._place(draft.row, draft.sequence.tokens), self._states(draft.row)
            place.grow(self._pool, needed)
            place.computed = self._valid(draft.row)
            self._mirrors[draft.row] = _Mirror(place, draft.known, states)
            before = states[0] if states and place.computed else ()
            placed = _Place(draft, place, (before, *states) if states else ())
            lag = draft.known - 1 - place.computed
            if lag <= catch_up:
                places.append(placed)
            elif catch_up:
                end = place.computed + catch_up
                behind.append(placed.chunk(end, None))
                place.computed = end
            catch_up = max(0, catch_up - lag)
        if behind:
            self._runner.run(Step(behind))
        self._guess(places)
        for each in places:
            if each.states:  # A state cannot be taken back, so the one kept has seen no guess.
                each.sequence.computed = each.draft.known

    def keep_only(self, rows: Container[Row]) -> None:
        for row in [row for row in self._mirrors if row not in rows]:
            (mirror := self._mirrors.pop(row)).place.release(self._pool)
            self._pool.release([block for state in mirror.states for block in state])

    def _room(self, row: Row) -> int:
        """The most tokens that it could hold for the row."""
        states = 0 if row in self._mirrors else 2 * self._layout.state_blocks
        return self._place(row, []).room(self._pool, states)

    def _states(self, row: Row) -> tuple[list[int], ...]:
        if mirror := self._mirrors.get(row):
            return mirror.states
        size = self._layout.state_blocks
        return (self._pool.take_many(size), self._pool.take_many(size)) if size else ()

    def _valid(self, row: Row) -> int:
        """How many of the row's tokens before the last are in the cache."""
        if not (mirror := self._mirrors.get(row)):
            return 0
        tokens, place = row.sequences[0].tokens, mirror.place
        end = min(place.computed, len(tokens) - 1)
        valid = min(mirror.known, end)
        while valid < end and place.tokens[valid] == tokens[valid]:
            valid += 1
        return valid

    def _place(self, row: Row, tokens: list[int]) -> Sequence:
        """The tokens on the blocks that the row has here."""
        blocks = mirror.place.blocks if (mirror := self._mirrors.get(row)) else ints()
        return Sequence(tokens, blocks=blocks, layout=self._layout)
