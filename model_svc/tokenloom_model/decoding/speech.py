"""A row that listens to a clip, and then decodes it in any of the other ways."""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tokenloom.runtime.control_tokens import SpeechTokens
from tokenloom_model.cache.clip import Clip
from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.decoding.rules import NO_TOKEN
from tokenloom_model.scheduling.queries import (
    Alignment,
    Choice,
    Edits,
    Finding,
    Probe,
    Query,
    Stretch,
    Survey,
)
from tokenloom_model.scheduling.rows import Failure, Heard, Prefilled, Prompt, Row, Update

_LIKELIEST = 5  # How many languages a stretch reports, besides the row's own.


@dataclass(frozen=True)
class Listening:
    """What a row finds out besides its tokens."""

    detect_language: bool = False
    survey_languages: bool = False
    align: bool = False


class SpeechRow(Row):
    """The logits after the start token tell the language, and whether anything is said at all.

    The language is read with nothing before that token, and silence with the prompt before it, so
    the row listens twice if it has both a prompt and a language to detect.

    To align, it holds back each output's last update for one more pass, over the whole output.
    """

    def __init__(
        self,
        prompt: Prompt,
        samples: bytes,
        speech: SpeechTokens,
        listening: Listening,
        decode: Callable[[Prompt], Row],
    ):
        self.clip = Clip(samples, prompt.scope)
        super().__init__(replace(prompt, scope=self.clip.digest))
        self._speech = speech
        self._decode = decode
        self._decoder = decode(self.prompt)
        self.width = self._decoder.width
        self._opening = opening(prompt.tokens, speech)
        self._detecting = listening.detect_language
        self._surveying = listening.survey_languages
        self._stretches: tuple[Stretch, ...] = ()
        self._align = listening.align
        self._outputs: dict[int, list[int]] = {}  # By index: the tokens of this attempt's updates.
        self._known = self._decoder.sequences[0].tokens[len(prompt.tokens) :]  # Of earlier ones.
        self._held: dict[Sequence, Update] = {}
        self._language_probability = 0.0
        self._listening = True
        self.prompt_reported = True  # It reports for itself, once it has listened.
        self._listen_to([speech.start] if self._detecting else self._opening)

    @property
    def max_length(self) -> int:
        return self._decoder.max_length

    def query(self, sequence: Sequence) -> Query | None:
        if self._held:
            return None
        if not self._listening:
            return self._decoder.query(sequence)
        wanted = [self._speech.no_speech]
        if self._detecting:
            wanted += self._speech.languages.values()
        return Query(len(wanted), Edits(allowed=wanted))

    def probe(self, sequence: Sequence) -> Probe | None:
        if self._surveying:
            return Survey(self._speech.start, tuple(self._speech.languages.values()))
        return Alignment(len(self.prompt.tokens)) if self._held else None

    def note(self, sequence: Sequence, finding: Finding) -> None:
        if self._surveying:
            self._surveying, self._stretches = False, finding.stretches
        else:
            self._held[sequence] = replace(self._held[sequence], token_ends=finding.token_ends)

    def advance(
        self, sequence: Sequence, choices: list[Choice]
    ) -> Iterable[Prefilled | Update] | Failure:
        if self._listening:
            return self._hear(sequence, choices) if choices else Failure(self, NO_TOKEN)
        if self._held:
            self.finished = all(update.token_ends for update in self._held.values())
            return list(self._held.values()) if self.finished else []
        outcome = self._decoder.advance(sequence, choices)
        self.sequences, self.finished = self._decoder.sequences, self._decoder.finished
        if isinstance(outcome, Failure):
            return replace(outcome, row=self)
        events = [replace(event, row=self) for event in outcome]
        return self._hold_endings(sequence, events) if self._align else events

    def _hold_endings(
        self, sequence: Sequence, events: list[Prefilled | Update]
    ) -> list[Prefilled | Update]:
        updates = [event for event in events if isinstance(event, Update)]
        for update in updates:
            output = self._outputs.setdefault(update.index, self._known.copy())
            output += (choice.token for choice in update.choices)
        if not self.finished:
            return events
        for update in updates:
            tokens = self.prompt.tokens + self._outputs[update.index]
            # A beam has given up its blocks by now, and finds them again in the prefix cache.
            whole = sequence if sequence.tokens == tokens else Sequence(tokens, self.prompt.scope)
            self._held[whole] = update
        self.finished = False
        if self.sequences != list(self._held):
            self.sequences = list(self._held)
        return []

    def _listen_to(self, tokens: list[int]) -> None:
        self.sequences = [Sequence(tokens.copy(), self.prompt.scope)]

    def _hear(self, sequence: Sequence, choices: list[Choice]) -> list[Prefilled]:
        logprobs = {choice.token: choice.score for choice in choices}  # Best first.
        no_speech = math.exp(logprobs.pop(self._speech.no_speech, -math.inf))
        if self._detecting and logprobs:
            self._adopt_language(logprobs)
        if sequence.tokens != self._opening:
            self._detecting = False
            self._listen_to(self._opening)
            return []

        self._listening = False
        self.sequences = self._decoder.sequences
        first = self.sequences[0]
        # It goes on in the same blocks, and always has a token left whose logits it can read.
        first.blocks = sequence.blocks[:]
        first.computed = min(sequence.computed, len(first.tokens) - 1)
        language = self.prompt.tokens[len(self._opening)] if self._speech.languages else None
        stretches = tuple(_likeliest(stretch, language) for stretch in self._stretches)
        heard = Heard(language, self._language_probability, no_speech, stretches)
        return [Prefilled(self, self.cached_tokens or 0, [], heard)]

    def _adopt_language(self, logprobs: dict[int, float]) -> None:
        language, best = next(iter(logprobs.items()))
        self._language_probability = 1 / sum(math.exp(each - best) for each in logprobs.values())
        tokens = self.prompt.tokens.copy()
        tokens[len(self._opening)] = language
        self.prompt = replace(self.prompt, tokens=tokens)
        self._decoder = self._decode(self.prompt)


def _likeliest(stretch: Stretch, own: int | None) -> Stretch:
    every = stretch.languages
    kept = {*heapq.nlargest(_LIKELIEST, every, every.__getitem__), own}
    return stretch._replace(languages={token: p for token, p in every.items() if token in kept})


def opening(tokens: list[int], speech: SpeechTokens) -> list[int]:
    """A prompt up to and including its last start token. Empty if it has none."""
    ends = (at + 1 for at, token in enumerate(tokens) if token == speech.start)
    return tokens[: max(ends, default=0)]
