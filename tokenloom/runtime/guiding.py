"""Which tokens an outline allows next. Free text mostly needs no mask, and so costs nothing."""

from collections.abc import Collection, Iterable, Iterator
from copy import copy
from itertools import takewhile
from typing import NamedTuple

from tokenloom.runtime import outline as parts
from tokenloom.runtime.grammars import GrammarError
from tokenloom.runtime.matching import Matcher, Matchers, shared_length
from tokenloom.runtime.outline import Outline, Position, marker_token
from tokenloom.v1 import worker_pb2 as pb


class _Step(NamedTuple):
    position: Position
    lead: list[int]  # Once a grammar has begun: tokens that spell its text so far.


class Guide:
    """One row's place in an outline, and in the grammars of its format and its calls.

    Like a Matcher, it rolls back or reads on to whichever tokens it is given.
    """

    def __init__(self, matchers: Matchers, row: pb.Row):
        texts = {parts.FORMAT: row.grammar, parts.CALLS: row.outline.call_grammar}
        self.grammar = "".join(texts.values())
        self._outline = Outline(row.outline)
        self._grammars = matchers.grammars
        self._matchers: dict[parts.Part, Matcher] = {
            part: Matcher(matchers, text) for part, text in texts.items() if text
        }
        self._end_tokens = frozenset(row.end_tokens)
        closings = [each.signal for each in self._outline.exits[parts.REASONING]]
        self._closing = marker_token(closings[0][0]) if closings else None  # If it is a token.
        self._read: list[int] = []  # Up to the token that begins a grammar.
        self._steps = [_Step(self._outline.start, [])]  # Before those, and after each.
        self._masks: dict[Position, bytes | None] = {}

    def prepare(self) -> None:
        """Comes first, and may take seconds. Raises GrammarError."""
        self._index = self._grammars.index().json_tokens.index
        if max(self._outline.markers, default=0) >= self._grammars.vocab_size:
            raise GrammarError("it has a token that is outside the model's vocabulary")
        for matcher in self._matchers.values():
            matcher.prepare()
        for part in (parts.REASONING, parts.TEXT):  # Searches the vocabulary before any step.
            list(self._completing(Position(part)))

    def fork(self) -> "Guide":
        twin = copy(self)
        twin._matchers = {part: matcher.fork() for part, matcher in self._matchers.items()}
        twin._read, twin._steps = self._read.copy(), self._steps.copy()
        return twin

    @property
    def problem(self) -> str | None:
        return next(filter(None, (each.problem for each in self._matchers.values())), None)

    def accepted(self, generated: list[int]) -> int:
        read, steps = self._read, self._steps
        shared = shared_length(read, generated)
        del read[shared:], steps[shared + 1 :]
        for token in generated[shared:]:
            if self._matcher or not (step := self._next(steps[-1].position, token)):
                break
            read.append(token)
            steps.append(step)
        if matcher := self._matcher:
            return len(read) + matcher.accepted(self._in_grammar(generated)) - len(steps[-1].lead)
        return len(read)

    def expect(self, generated: list[int]) -> None:
        self.accepted(generated)
        if matcher := self._matcher:
            matcher.expect(self._in_grammar(generated))

    def mask(self, generated: list[int]) -> bytes | None:
        """None if any token may come."""
        if self.accepted(generated) < len(generated):
            return self._edited(0, ())
        if matcher := self._matcher:
            return matcher.mask(self._in_grammar(generated))
        position = self._steps[-1].position
        if position.part == parts.REASONING:
            position = position._replace(tokens=0)  # The last token before the budget is as free.
        if position not in self._masks:
            part = position.part
            closed = part in parts.JUNCTIONS and self._outline.fallback(part) != parts.TEXT
            self._masks[position] = (self._junction_mask if closed else self._free_mask)(position)
        return self._masks[position]

    def merged(self, generated: list[int]) -> list[int]:
        """A model that would end inside its reasoning closes it instead, and so gives an answer.

        With the end tokens only banned, it would often ramble on to its limit.
        """
        self.accepted(generated)
        if self._steps[-1].position.part != parts.REASONING or self._closing is None:
            return []
        return [self._closing, *sorted(self._end_tokens)]

    @property
    def _matcher(self) -> Matcher | None:
        return self._matchers.get(self._steps[-1].position.part)

    def _in_grammar(self, generated: list[int]) -> list[int]:
        return self._steps[-1].lead + generated[len(self._read) :]

    def _next(self, position: Position, token: int) -> _Step | None:
        """None if the token may not come there."""
        piece = parts.piece(token, self._index.text_of(token), self._outline.markers)
        after, spans = self._outline.advance(position, piece)
        if after.part == parts.REFUSED or token in self._end_tokens:
            return None
        if not (matcher := self._matchers.get(after.part)):
            return _Step(after, [])
        lead = self._tokens_for(spans[-1][1])
        return _Step(after, lead) if matcher.accepted(lead) == len(lead) else None

    def _tokens_for(self, text: str) -> list[int]:
        """The longest first. An end token stands for a byte that no token spells."""
        tokens = []
        while text:
            token = max(self._beginning(text), default=(1, min(self._grammars.end_tokens)))
            tokens.append(token[1])
            text = text[token[0] :]
        return tokens

    def _beginning(self, text: str) -> Iterator[tuple[int, int]]:
        """Each token that the text begins with, after the length of its piece."""
        if (token := marker_token(text[0])) is not None:
            yield 1, token
        run = _leading_bytes(text)
        for size in range(1, len(run) + 1):
            yield from ((size, token) for token in self._index.spelling(run[:size]))

    def _completing(self, position: Position) -> Iterator[int]:
        """At least the tokens that would complete a signal."""
        part, held, _ = position
        # From a junction, one token may fall back into text and complete a signal there.
        free_part = self._outline.fallback(part) if part in parts.JUNCTIONS else part
        for source in {part, free_part}:
            for signal, _, _ in self._outline.exits[source]:
                for begun in range(len(signal)):
                    if held.endswith(signal[:begun]):
                        yield from self._starting(signal[begun:])
                if source == free_part and len(run := _leading_bytes(signal)) == len(signal):
                    yield from self._index.containing(run)

    def _starting(self, text: str) -> Iterator[int]:
        """The tokens whose pieces start with the text."""
        if len(run := _leading_bytes(text)) == len(text):
            yield from self._index.starting(run)
        elif len(text) == 1 and (token := marker_token(text)) is not None:
            yield token

    def _free_mask(self, position: Position) -> bytes | None:
        """Where any text may come, but not one that completes a signal into a dead end."""
        banned = {token for token in self._completing(position) if not self._next(position, token)}
        banned -= self._end_tokens
        must_go_on = self._closing is not None or self._outline.otherwise != parts.TEXT
        if position.part == parts.ANSWER or (position.part == parts.REASONING and must_go_on):
            banned |= self._end_tokens
        return self._edited((1 << self._grammars.vocab_size) - 1, (), banned) if banned else None

    def _junction_mask(self, position: Position) -> bytes:
        """Where only a signal may come, or else the format."""
        part, held, _ = position
        signals = [each.signal for each in self._outline.exits[part]]
        if part == parts.ANSWER:
            signals.append("\n\n")  # The gap after the reasoning.
        candidates = set(self._completing(position))
        for signal in signals:
            if signal.startswith(held) and signal != held:
                candidates.update(token for _, token in self._beginning(signal[len(held) :]))
        allowed = {token for token in candidates if self._next(position, token)}
        in_format = b""
        if self._outline.fallback(part) == parts.FORMAT:
            in_format = self._matchers[parts.FORMAT].mask(self._tokens_for(held))
        return self._edited(int.from_bytes(in_format, "little"), allowed, candidates - allowed)

    def _edited(self, bits: int, allowed: Iterable[int], banned: Collection[int] = ()) -> bytes:
        mask = bytearray(bits.to_bytes(-(-self._grammars.vocab_size // 32) * 4, "little"))
        for token in allowed:
            mask[token // 8] |= 1 << token % 8
        for token in banned:
            mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)


def constraint_of(matchers: Matchers, row: pb.Row) -> Guide | Matcher | None:
    if row.HasField("outline"):
        return Guide(matchers, row)
    return Matcher(matchers, row.grammar) if row.grammar else None


def _leading_bytes(text: str) -> bytes:
    return "".join(takewhile(lambda each: marker_token(each) is None, text)).encode("latin-1")
