"""What a completion and a chat have in common, once their parameters have been read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.http.errors import bad_value
from tokenloom_gateway.http.parameters import Parameters
from tokenloom_gateway.text.detokenizer import Vocabulary


@dataclass(frozen=True)
class Prompt:
    request: pb.GenerateRequest
    ids: list[int]
    score: pb.TextScore
    vocabulary: Vocabulary


@dataclass(frozen=True)
class Streaming:
    usage_at_end: bool
    usage_throughout: bool

    @classmethod
    def read(cls, body: Parameters) -> "Streaming | None":
        if not body.get("stream", bool):
            if body.get("stream_options", dict):
                raise bad_value("stream_options", "needs stream to be true")
            return None
        with body.nested("stream_options") as options:
            options.only("include_obfuscation", False)
            at_end = options.get("include_usage", bool)
            throughout = options.get("continuous_usage_stats", bool)
        return cls(bool(at_end or throughout), bool(throughout))


# Writes one choice: all of it in one call, or in a stream a call for each part.
Choice = Callable[[pb.Output], dict[str, Any]]


@dataclass(frozen=True)
class Order:
    requests: Sequence[pb.GenerateRequest]  # One for each prompt.
    streaming: Streaming | None
    new_choice: Callable[[Prompt], Choice]
    id_prefix: str
    kind: str  # The answer's `object`.
    slow_to_write: bool  # Its choices take work for each token.
