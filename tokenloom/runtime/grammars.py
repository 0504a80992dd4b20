"""Compiles grammars with llguidance, which is imported only when it is needed."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tokenloom.runtime.errors import first_line
from tokenloom.runtime.repeats import JsonTokens

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_ROW_ITEMS = 50_000  # By default an object may have only 500 optional properties.
DEAD_END = "no text can complete it"


class GrammarError(Exception):
    """Says what is wrong with a format. It may quote the caller, so it is not for the log."""


class Indexed(NamedTuple):
    tokenizer: "LLTokenizer"
    json_tokens: JsonTokens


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
        self._indexed: Indexed | None = None
        self._indexing = threading.Lock()
        self.compiled = lru_cache(kept)(self._compile)  # To be copied, never advanced.

    @property
    def indexed_tokens(self) -> int:
        """How many bits llguidance's masks have."""
        return self.index().tokenizer.vocab_size

    def index(self) -> Indexed:
        """The first grammar does this, unless it was done before there was anything to stall."""
        with self._indexing:
            self._indexed = self._indexed or self._index_vocabulary()
        return self._indexed

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=_ROW_ITEMS, verbose_errors=False)
        matcher = LLMatcher(self.index().tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Finds a grammar that no text matches.
        if problem := matcher.get_error() or "\n".join(matcher.get_grammar_warnings()):
            raise GrammarError(reworded(problem))
        return matcher

    def _index_vocabulary(self) -> Indexed:
        from tokenloom.runtime.token_index import TokenIndex

        if not self.end_tokens:
            raise GrammarError("the model has no end token with which to close an answer")
        definition = self._definition()
        try:
            index = TokenIndex(definition, self.vocab_size, self.end_tokens)
        except ValueError as error:
            raise GrammarError(f"the model's tokenizer is unfit: {first_line(error)}") from error
        return Indexed(index.for_llguidance(), JsonTokens(index))


def reworded(error: str) -> str:
    """One line, without llguidance's listing of its own grammar or advice on its own options."""
    if error.startswith("NoExtensionBias"):
        return DEAD_END
    if error.startswith(("Parser Error", "lexer error", "Lexer Error", "panic", "fuel")):
        return "it is too complex to follow; simplify it"
    if "too deeply nested" in error:
        return "it is nested too deeply"
    lines = error.splitlines()
    if "regex parse error" in error:
        causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        lines = [f"a pattern is not valid: {cause}" for cause in causes] or lines
    return lines[0].rpartition("(in regex): ")[2][:300]
