"""What a completion and a chat have in common, once their parameters have been read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.dispatch.vocabulary import Vocabulary
from tokenloom_gateway.http.logprobs import TokenNames
from tokenloom_gateway.http.parameters import Parameters


@dataclass(frozen=True)
class Prompt:
    request: pb.GenerateRequest
    ids: list[int]
    score: pb.TextScore
    vocabulary: Vocabulary
    names: TokenNames

    @cached_property
    def text(self) -> str:
        return self.vocabulary.decode(self.ids)


@dataclass(frozen=True)
class Streaming:
    usage_at_end: bool
    usage_throughout: bool

    @classmethod
    def read(cls, body: Parameters) -> "Streaming | None":
        with body.nested("stream_options") as options:
            options.ignore(include_obfuscation=bool)
            at_end = options.get("include_usage", bool)
            throughout = options.get("continuous_usage_stats", bool)
        if not body.get("stream", bool):
            return None
        return cls(bool(at_end or throughout), bool(throughout))


# Gives a choice's members for `json_object`: in one call, or in a stream a call for each part.
Choice = Callable[[pb.Output], dict[str, Any]]


@dataclass(frozen=True)
class Order:
    requests: Sequence[pb.GenerateRequest]  # One for each prompt.
    n: int  # Choices for each: its one sample that many times, all of its samples, or the best.
    streaming: Streaming | None
    new_choice: Callable[[Prompt], Choice]
    id_prefix: str
    kind: str  # The answer's `object`.
    echo: bool = False

    @property
    def slow_to_write(self) -> bool:
        """Whether its choices take work for each token."""
        return self.echo or self.requests[0].HasField("logprobs")

    @property
    def held_bytes(self) -> int:
        return sum(request.ByteSize() for request in self.requests)
