"""What passes between the gateway and a checker process, pickled."""

from collections.abc import Mapping
from typing import NamedTuple


class Question(NamedTuple):
    field: str  # json_schema or regex.
    source: str
    received: Mapping[int, list[int]]  # By output, the tokens of a stream that is resumed.
    tokenizer_hash: str
    vocab_size: int
    end_tokens: tuple[int, ...]
    definition: str  # The tokenizer's. Left empty once this process has had it.
    cpu_seconds: float


class Verdict(NamedTuple):
    grammar: str = ""
    refusal: str = ""
