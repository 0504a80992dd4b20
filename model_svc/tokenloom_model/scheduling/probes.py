"""What a row asks about its clip besides logits, and what a runner finds."""

from dataclasses import dataclass
from typing import NamedTuple


class Stretch(NamedTuple):
    """The language of a clip's positions from `start` to `end`, heard alone."""

    start: int
    end: int
    languages: dict[int, float]  # By token: probabilities among the languages.


@dataclass(frozen=True, slots=True)
class Survey:
    """Asks for the clip's stretches."""

    start_token: int
    languages: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Alignment:
    """Asks at which of the clip's positions each of a sequence's tokens after the prompt ends."""

    prompt_length: int


Probe = Survey | Alignment


@dataclass(frozen=True, slots=True)
class Finding:
    stretches: tuple[Stretch, ...] = ()
    token_ends: tuple[int, ...] = ()
