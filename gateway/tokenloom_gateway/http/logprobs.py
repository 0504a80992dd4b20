"""Log-probabilities in the two shapes of OpenAI's API, which names tokens by their text."""

import functools
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.text.detokenizer import Detokenizer, Vocabulary

_IMPOSSIBLE = -9999.0  # JSON has no infinity.
Scored = tuple[int, float]


def _positions(part: pb.Output | pb.TextScore) -> Iterator[tuple[Scored, list[Scored]]]:
    """Each token, with the likeliest at its position."""

    def scored(each: pb.Output | pb.TextScore | pb.Alternatives) -> list[Scored]:
        logprobs = (max(logprob, _IMPOSSIBLE) for logprob in each.logprobs)
        return list(zip(each.token_ids, logprobs, strict=True))

    for chosen, others in zip_longest(scored(part), part.alternatives):
        yield chosen, scored(others) if others else []


class TokenNames:
    def __init__(self, vocabulary: Vocabulary):
        self.bytes_of = functools.cache(vocabulary.bytes_of)

    def __call__(self, token: int) -> str:
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))


class Offsets:
    """Where each token begins in the text that they make, in characters."""

    def __init__(self, detokenizer: Detokenizer, start: int = 0):
        self._detokenizer = detokenizer
        self._settled = start

    def of(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._settled + len(self._detokenizer.unsettled()))
            self._settled += len(self._detokenizer.push([token]))
        return offsets

    @property
    def end(self) -> int:
        return self._settled + len(self._detokenizer.rest())


def columns(part: pb.Output | pb.TextScore, name: TokenNames) -> dict[str, list[Any]]:
    """For a completion. The token itself is always among its `top_logprobs`."""
    tokens, logprobs, tops = [], [], []
    for (token, logprob), others in _positions(part):
        top: dict[str, float] = {}
        for each, value in (*others, (token, logprob)):
            top.setdefault(name(each), value)  # Of two tokens that read the same, the likelier.
        tokens.append(name(token))
        logprobs.append(logprob)
        tops.append(top)
    return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops}


def entries(output: pb.Output, name: TokenNames) -> list[dict[str, Any]]:
    """For a chat."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"token": name(token), "logprob": logprob, "bytes": list(name.bytes_of(token))}

    return [
        entry(*chosen) | {"top_logprobs": [entry(*other) for other in others]}
        for chosen, others in _positions(output)
    ]
