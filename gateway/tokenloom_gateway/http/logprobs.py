"""Log-probabilities in the two shapes of OpenAI's API, which names tokens by their text."""

import functools
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.dispatch.vocabulary import Vocabulary
from tokenloom_gateway.generation.outputs import Detokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity.
Scored = tuple[int, float]


def _scored(part: pb.Output | pb.TextScore | pb.Alternatives) -> Iterator[Scored]:
    logprobs = (each if each > _IMPOSSIBLE else _IMPOSSIBLE for each in part.logprobs)
    return zip(part.token_ids, logprobs, strict=True)


def _positions(part: pb.Output | pb.TextScore) -> Iterator[tuple[Scored, Iterable[Scored]]]:
    """Each token, with the likeliest at its position."""
    for chosen, others in zip_longest(_scored(part), part.alternatives):
        yield chosen, _scored(others) if others else ()


class TokenNames:
    def __init__(self, vocabulary: Vocabulary):
        self.bytes_of = bytes_of = vocabulary.bytes_of
        self.of = functools.cache(lambda token: _name(bytes_of(token)))


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class Offsets:
    """Where each token begins in the text that they make, in characters."""

    def __init__(self, detokenizer: Detokenizer, start: int = 0):
        self._detokenizer = detokenizer
        self._settled = start

    def of(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            offset = self._settled + len(self._detokenizer.unsettled())
            self._settled += len(self._detokenizer.push([token]))
            yield offset


def columns(part: pb.Output | pb.TextScore, names: TokenNames) -> dict[str, Iterator[Any]]:
    """For a completion. The token itself is always among its `top_logprobs`."""

    def top(chosen: Scored, others: Iterable[Scored]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in (*others, chosen):
            named.setdefault(names.of(token), logprob)  # Of two that read the same, the likelier.
        return named

    return {
        "tokens": map(names.of, part.token_ids),
        "token_logprobs": (logprob for _, logprob in _scored(part)),
        "top_logprobs": (top(*position) for position in _positions(part)),
    }


def entries(output: pb.Output, names: TokenNames) -> Iterator[dict[str, Any]]:
    """For a chat."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        spelling = list(names.bytes_of(token))
        return {"token": names.of(token), "logprob": logprob, "bytes": spelling}

    for chosen, others in _positions(output):
        yield entry(*chosen) | {"top_logprobs": [entry(*other) for other in others]}
