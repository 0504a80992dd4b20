"""What Whisper may write next, as transformers' logits processors have it."""

from dataclasses import dataclass, replace

from tokenloom.runtime.control_tokens import SpeechTokens
from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.scheduling.queries import Edits


@dataclass(frozen=True, kw_only=True)
class SpeechRules(Rules):
    speech: SpeechTokens

    def is_steady(self, generated: int) -> bool:
        return False

    def edits(self, sequence: Sequence, prompt_length: int) -> Edits:
        tokens = sequence.tokens
        speech, written = self.speech, tokens[prompt_length:]
        edits = super().edits(sequence, prompt_length) or Edits()
        banned = {*edits.banned, *speech.suppressed, *(() if written else speech.suppressed_first)}
        if tokens[prompt_length - 1] == speech.no_timestamps:
            return replace(edits, banned=banned, renormalised=True)
        return replace(
            edits,
            banned={*banned, speech.no_timestamps},
            banned_spans=_out_of_turn(written, speech),
            pooled_from=speech.first_timestamp,
            renormalised=True,
        )


def _out_of_turn(written: list[int], speech: SpeechTokens) -> list[slice]:
    """A segment is a timestamp, some text and a later timestamp, and time never runs back."""
    first = speech.first_timestamp
    if not written:
        latest = speech.max_initial_timestamp
        return [slice(first), *([] if latest is None else [slice(first + latest + 1, None)])]
    if written[-1] < first:
        opened = next((token for token in reversed(written) if token >= first), 0)
        return [slice(first, opened + 1)]
    if len(written) > 1 and written[-2] < first:  # A segment has closed: open the next, or end.
        return [slice(speech.end), slice(first, written[-1])]
    return [slice(first, None)]
