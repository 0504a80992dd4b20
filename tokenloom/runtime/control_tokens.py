"""Whisper's control tokens."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class SpeechTokens:
    start: int  # <|startoftranscript|>
    previous: int  # <|startofprev|>
    no_timestamps: int
    end: int  # Every token before it is text.
    languages: Mapping[str, int]  # By code, such as "en". Empty for an English-only model.
    tasks: Mapping[str, int]  # "transcribe" and "translate". Empty likewise.
    suppressed: frozenset[int]
    suppressed_first: frozenset[int]  # Only as an output's first token.
    max_initial_timestamp: int | None  # Counted from the first timestamp.

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        """<|0.00|>. Each token after it is 20 ms later."""
        return self.no_timestamps + 1
