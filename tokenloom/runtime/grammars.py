"""Compiles grammars with llguidance, which is imported only when it is needed."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from tokenloom.runtime.errors import first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_ROW_ITEMS = 50_000  # By default an object may have only 500 optional properties.
_DEAD_END = "NoExtensionBias"


class GrammarError(Exception):
    """Says what is wrong with a format. It may quote the caller, so it is not for the log."""


class Grammars:
    """Compiles grammars for one model, on any thread.

    llguidance releases the GIL to compile and to make a mask, but not to index the vocabulary,
    which is done once.
    """

    def __init__(
        self,
        definition: Callable[[], str],
        vocab_size: int,
        end_tokens: Sequence[int],
        kept: int = 32,
    ):
        """`definition` gives the text of a tokenizer.json. The last `kept` stay compiled."""
        self.end_tokens = tuple(end_tokens)
        self._definition = definition
        self.vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._indexing = threading.Lock()
        self.compiled = lru_cache(kept)(self._compile)  # To be copied, never advanced.

    @property
    def indexed_tokens(self) -> int:
        """How many bits llguidance's masks have."""
        return self.index().vocab_size

    def index(self) -> "LLTokenizer":
        """The first grammar does this, unless it was done before there was anything to stall."""
        with self._indexing:
            self._tokenizer = self._tokenizer or self._index_vocabulary()
        return self._tokenizer

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=_ROW_ITEMS, verbose_errors=False)
        matcher = LLMatcher(self.index(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Finds a grammar that no text matches.
        if problem := matcher.get_error() or "\n".join(matcher.get_grammar_warnings()):
            raise GrammarError(reworded(problem))
        return matcher

    def _index_vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not self.end_tokens:
            raise GrammarError("the model has no end token with which to close an answer")
        definition, end = self._definition(), min(self.end_tokens)
        try:
            try:
                bare = LLTokenizer(definition, self.vocab_size, end, slices=[])
            except ValueError:  # Some tokenizers have more tokens than their model.
                bare = LLTokenizer(definition, None, end, slices=[])
        except ValueError as error:
            raise GrammarError(f"the model's tokenizer is unfit: {first_line(error)}") from error
        return bare.with_slices(LLTokenizer.json_slices())  # Apart, so that others run in between.


def reworded(error: str) -> str:
    """One line, without llguidance's listing of its own grammar or advice on its own options."""
    if error.startswith(_DEAD_END):
        return "no text can complete it"
    if error.startswith("oneOf constraints"):
        return "oneOf has choices that may overlap; use anyOf, or give each a required const"
    if error.startswith(("Parser Error", "lexer error", "Lexer Error")):
        return "it is too complex to follow; simplify it"
    lines = error.splitlines()
    if "regex parse error" in error:
        causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        lines = [f"a pattern is not valid: {cause}" for cause in causes] or lines
    return lines[0].rpartition("(in regex): ")[2][:300]
