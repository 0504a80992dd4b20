"""The tokens that a checkpoint says its model must never generate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Bans:
    first: tuple[int, ...] = ()  # As an output's first token.
    sequences: tuple[tuple[int, ...], ...] = ()  # The last token of each may not follow the rest.

    def __bool__(self) -> bool:
        return bool(self.first or self.sequences)

    def after(self, tokens: list[int], prompt_length: int) -> set[int]:
        banned = set(self.first) if len(tokens) == prompt_length else set()
        for *before, last in self.sequences:
            if not before or tokens[-len(before) :] == before:
                banned.add(last)
        return banned


NO_BANS = Bans()
