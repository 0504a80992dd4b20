"""Prompt lookup: guesses that a text goes on as it did the last time that it ended this way."""

from collections.abc import Iterator

_SIZES = (4, 2, 1)  # Of the n-grams that are indexed.
LONG_MATCH = 24  # Matches are measured no further back than this.


class Lookup:
    """Follows one list of tokens, which only grows, at a constant cost for each."""

    def __init__(self, tokens: list[int]):
        self.matched = 0  # How many of the last tokens repeat those before `_source`.
        self._tokens = tokens
        self._seen = len(tokens)
        self._source = 0
        self._after: dict[tuple[int, ...], int] = {}  # Where each n-gram last ended.
        for size in _SIZES:
            grams = zip(*(tokens[skip:-1] for skip in range(size)), strict=False)
            self._after.update(zip(grams, range(size, len(tokens)), strict=True))
        self._index()

    def catch_up(self) -> Iterator[tuple[int, bool]]:
        """For each new token that it had a guess at: the match's length, and whether it held."""
        while self._seen < len(self._tokens):
            held = self.matched > 0 and self._tokens[self._source] == self._tokens[self._seen]
            if self.matched:
                yield self.matched, held
            self._seen += 1
            self._source += 1
            self.matched = self.matched + 1 if held else 0
            self._index()

    def draft(self, length: int) -> list[int]:
        """A copy that runs into its own start goes round again, as a loop in the text would."""
        period = self._tokens[self._source : self._source + length]
        return (period * -(-length // len(period)))[:length]

    def _index(self) -> None:
        """Adds the n-grams that end here, and moves to a longer match if one of them shows it."""
        end = self._seen
        for size in _SIZES:
            if size <= end:
                gram = tuple(self._tokens[end - size : end])
                if size > self.matched and (source := self._after.get(gram)):
                    self._source, self.matched = source, self._measure(source, size)
                self._after[gram] = end

    def _measure(self, source: int, length: int) -> int:
        tokens, most = self._tokens, min(source, LONG_MATCH)
        while length < most and tokens[source - length - 1] == tokens[self._seen - length - 1]:
            length += 1
        return length
