"""A row that listens to a clip, and then decodes it in any of the other ways."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from tokenloom.runtime.control_tokens import SpeechTokens
from tokenloom_model.decoding.rules import NO_TOKEN
from tokenloom_model.scheduling.clips import Clip
from tokenloom_model.scheduling.queries import Choice, Edits, Query
from tokenloom_model.scheduling.rows import Failure, Heard, Prompt, PromptRead, Row, Update
from tokenloom_model.scheduling.sequence import Sequence


class SpeechRow(Row):
    """The logits after the start token tell the language, and whether anything is said at all.

    The language is read with nothing before that token, and silence with the prompt before it, so
    the row listens twice if it has both a prompt and a language to detect.
    """

    def __init__(
        self,
        prompt: Prompt,
        samples: bytes,
        speech: SpeechTokens,
        detect_language: bool,
        decode: Callable[[Prompt], Row],
    ):
        self.clip = Clip(samples, prompt.scope)
        super().__init__(replace(prompt, scope=self.clip.digest))
        self._speech = speech
        self._decode = decode
        self._decoder = decode(self.prompt)
        self.width = self._decoder.width
        self._peak_blocks = self._decoder.peak_blocks + len(self.clip.keys)
        self._opening = opening(prompt.tokens, speech)
        self._detecting = detect_language
        self._language_probability = 0.0
        self._listening = True
        self.prompt_reported = True  # It reports for itself, once it has listened.
        self._listen_to([speech.start] if detect_language else self._opening)

    @property
    def peak_blocks(self) -> int:
        return self._peak_blocks

    def query(self, sequence: Sequence) -> Query | None:
        if not self._listening:
            return self._decoder.query(sequence)
        wanted = [self._speech.no_speech]
        if self._detecting:
            wanted += self._speech.languages.values()
        return Query(len(wanted), Edits(allowed=wanted))

    def advance(
        self, sequence: Sequence, choices: list[Choice]
    ) -> Iterable[PromptRead | Update] | Failure:
        if self._listening:
            return self._hear(sequence, choices) if choices else Failure(self, NO_TOKEN)
        outcome = self._decoder.advance(sequence, choices)
        self.sequences, self.finished = self._decoder.sequences, self._decoder.finished
        if isinstance(outcome, Failure):
            return replace(outcome, row=self)
        return [replace(event, row=self) for event in outcome]

    def _listen_to(self, tokens: list[int]) -> None:
        self.sequences = [Sequence(tokens.copy(), self.prompt.scope)]

    def _hear(self, sequence: Sequence, choices: list[Choice]) -> list[PromptRead]:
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
        first.blocks = sequence.blocks.copy()
        first.computed = min(sequence.computed, len(first.tokens) - 1)
        language = self.prompt.tokens[len(self._opening)] if self._speech.languages else None
        heard = Heard(language, self._language_probability, no_speech)
        return [PromptRead(self, self.cached_tokens or 0, [], heard)]

    def _adopt_language(self, logprobs: dict[int, float]) -> None:
        language, best = next(iter(logprobs.items()))
        self._language_probability = 1 / sum(math.exp(each - best) for each in logprobs.values())
        tokens = self.prompt.tokens.copy()
        tokens[len(self._opening)] = language
        self.prompt = replace(self.prompt, tokens=tokens)
        self._decoder = self._decode(self.prompt)


def opening(tokens: list[int], speech: SpeechTokens) -> list[int]:
    """A prompt up to and including its last start token. Empty if it has none."""
    ends = (at + 1 for at, token in enumerate(tokens) if token == speech.start)
    return tokens[: max(ends, default=0)]
