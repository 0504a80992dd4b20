"""Follows a chat's answer through its parts: reasoning, text or a format, and calls.

The model worker does so to know which tokens to allow, and the gateway to know what each token is.
Both read *pieces*: a token's bytes, one character each, or for a marker a character of its own. So
ordinary tokens that spell a marker are text.
"""

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from tokenloom.v1 import worker_pb2 as pb

REFUSED = pb.PART_UNSPECIFIED
START, CLOSING, ANSWER = pb.PART_START, pb.PART_CLOSING, pb.PART_ANSWER
REASONING, TEXT, FORMAT, CALLS = pb.PART_REASONING, pb.PART_TEXT, pb.PART_FORMAT, pb.PART_CALLS
JUNCTIONS = (START, CLOSING, ANSWER)
_FIRST_MARKER = 0x10000
_GAP_TOKENS = 2  # Of line breaks between the reasoning and the answer.
Part = int
Span = tuple[Part, str]


def marker(token: int) -> str:
    return chr(_FIRST_MARKER + token)


def marker_token(character: str) -> int | None:
    """None for a byte."""
    return ord(character) - _FIRST_MARKER if ord(character) >= _FIRST_MARKER else None


def piece(token: int, spelling: bytes, markers: Container[int]) -> str:
    return marker(token) if token in markers else spelling.decode("latin-1")


class Exit(NamedTuple):
    signal: str
    target: Part
    kept: str


class Position(NamedTuple):
    part: Part
    held: str = ""  # It could be the start of a signal.
    tokens: int = 0  # Of the reasoning, or of the gap after it.


class Outline:
    def __init__(self, message: pb.Outline):
        self.otherwise: Part = message.otherwise
        self.exits: defaultdict[Part, list[Exit]] = defaultdict(list)
        for each in message.exits:
            self.exits[each.source].append(Exit(each.signal, each.target, each.kept))
        characters = {character for each in message.exits for character in each.signal}
        self.markers = {token for token in map(marker_token, characters) if token is not None}
        self._budget = message.reasoning_budget if message.HasField("reasoning_budget") else None
        self.start = self._read(message.start, "", 0, [])

    def fallback(self, part: Part) -> Part:
        """Where a junction leads if no signal comes."""
        return REFUSED if part == CLOSING else self.otherwise

    def advance(self, position: Position, new: str) -> tuple[Position, list[Span]]:
        """Takes one token's piece. Also returns the text that is now known to be each part's."""
        part, held, tokens = position
        spans: list[Span] = []
        return self._read(part, held + new, tokens + (part == REASONING), spans), spans

    def _read(self, part: Part, text: str, tokens: int, spans: list[Span]) -> Position:
        exits = self.exits[part]
        if part in JUNCTIONS:
            if part == ANSWER and tokens < _GAP_TOKENS and text and not text.strip("\n"):
                return Position(part, "", tokens + 1)
            for signal, target, kept in exits:
                if text.startswith(signal):
                    return self._read(target, kept + text[len(signal) :], 0, spans)
            if not text or any(each.signal.startswith(text) for each in exits):
                return Position(part, text, tokens)
            return self._read(self.fallback(part), text, 0, spans)
        if found := [(at, each) for each in exits if (at := text.find(each.signal)) >= 0]:
            at, (signal, target, kept) = min(found)
            spans.append((part, text[:at]))
            return self._read(target, kept + text[at + len(signal) :], 0, spans)
        if part == REASONING and self._budget is not None and tokens >= self._budget:
            spans.append((part, text))
            return Position(CLOSING)
        safe = min((safe_length(text, each.signal) for each in exits), default=len(text))
        spans.append((part, text[:safe]))
        return Position(part, text[safe:], tokens)


def safe_length(text: str, signal: str) -> int:
    """How much of the text comes before an end that could be the start of the signal."""
    at = max(len(text) - len(signal), -1)
    while (at := text.find(signal[0], at + 1)) >= 0:
        if signal.startswith(text[at:]):
            return at
    return len(text)
