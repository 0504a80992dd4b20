"""What a row asks about its logits, its clip and its states, and what a runner answers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom_model.cache.table import Ints


class SamplingParams(NamedTuple):
    """How to pick one token. The default takes the best."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    sequence_index: int = 0
    position: int = 0  # Of the token, from the start of the prompt. A runner fills it in.


class Penalties(NamedTuple):
    """A token that came before is moved away from winning by the factor `repetition`. Then it is
    lowered by `presence + frequency * count - bias` if it was generated, and else by `-bias`.
    """

    history: "Ints | None"  # Its tokens before the position that is read count. None: only bias.
    prompt_length: int = 0
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    bias: Mapping[int, float] = {}


@dataclass(frozen=True, slots=True)
class Edits:
    """Changes to some tokens' scores before the pick, applied in this order."""

    penalties: Penalties | None = None
    merged: Sequence[int] = ()  # The first of these tokens takes the best of all their scores.
    banned: Collection[int] = ()
    banned_spans: Collection[slice] = ()
    allowed: Collection[int] | None = None  # Set: every other token is banned.
    mask: bytes | None = None  # The same with a bit for each token, as `Ops.mask` takes it.
    # Set: the tokens before this one are banned if the rest together are likelier than each.
    pooled_from: int | None = None
    renormalised: bool = False  # The log-probabilities reported are those of the edited scores.


@dataclass(frozen=True, slots=True, eq=False)
class Query:
    """Asks for one token drawn from the edited logits, or for the best edited log-probabilities.

    It names no position, so most rows ask the very same one at every step.
    """

    pick: SamplingParams | int  # A draw, or how many candidates.
    edits: Edits | None = None
    alternatives: int | None = None  # Set: also the model's own log-probabilities.


class Logprob(NamedTuple):
    value: float
    alternatives: tuple[tuple[int, float], ...] = ()  # The likeliest tokens, best first.


class Choice(NamedTuple):
    token: int
    logprob: Logprob | None = None
    score: float = 0.0  # A candidate's edited log-probability.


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


@dataclass(frozen=True, slots=True)
class Pool:
    """Asks for the one vector that stands for all of a sequence's tokens."""

    dimensions: int = 0  # 0: all.
    second_from: int = 0  # Above 0: the tokens from this one on are a pair's second text.


Probe = Survey | Alignment | Pool


@dataclass(frozen=True, slots=True)
class Finding:
    stretches: tuple[Stretch, ...] = ()
    token_ends: tuple[int, ...] = ()
    vector: bytes = b""  # Of float32.


@dataclass(slots=True)
class ChunkOutput:
    """What came of one chunk."""

    choices: list[Choice] = field(default_factory=list)  # Empty if no token could be picked.
    scored: Sequence[Logprob] = ()  # For the chunk's `scored` tokens.
    accepted: int = 0  # How many draft tokens held. `choices` is then those and the one after.
    finding: Finding | None = None  # For the chunk's probe.
