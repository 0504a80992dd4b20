"""A model's vocabulary as formats see it: each token's bytes, and the tokens for a text."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile

from llguidance import LLTokenizer, TokenizerWrapper

_CONTROL = b"\xff"  # Starts the bytes of a token that llguidance never takes for text.


class TokenIndex:
    """llguidance calls it to tokenize text that a format forces. Raises ValueError if unfit."""

    bos_token_id = None

    def __init__(self, definition: str, vocab_size: int, end_tokens: Sequence[int]):
        self.eos_token_id = end = min(end_tokens)
        try:
            self._tokenizer = LLTokenizer(definition, vocab_size, end, slices=[])
        except ValueError:  # Some tokenizers have more tokens than their model.
            self._tokenizer = LLTokenizer(definition, None, end, slices=[])
        self.tokens = list(map(self._bytes_of, range(self._tokenizer.vocab_size)))
        for token, text in _added_texts(definition).items():
            if self.is_text(token):
                self.tokens[token] = text.encode()
        for token in (*end_tokens, *range(vocab_size, len(self.tokens))):
            if self.is_text(token):
                self.tokens[token] = _CONTROL + self.tokens[token]
        text_tokens = filter(self.is_text, range(len(self.tokens)))
        self._sorted = sorted(text_tokens, key=self.tokens.__getitem__)
        self.containing = lru_cache(64)(self._containing)

    def for_llguidance(self) -> LLTokenizer:
        bare = LLTokenizer(TokenizerWrapper(self), slices=[])
        return bare.with_slices(LLTokenizer.json_slices())  # Apart, so that others run in between.

    def __call__(self, text: bytes) -> list[int]:
        """Ordinary tokens that spell just this text, or else lead up to an end token.

        The tokenizer's own may not: it reads a control token's spelling as that token, and may
        normalise the text or put a space before it.
        """
        characters = text.decode()
        tokens = self._tokenizer.tokenize_str(characters)
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        if half := len(characters) // 2:
            return self(characters[:half].encode()) + self(characters[half:].encode())
        singly = [self.spelling(bytes([byte])) or [self.eos_token_id] for byte in text]
        return self.spelling(text)[-1:] or [tokens[-1] for tokens in singly]

    def spelling(self, text: bytes) -> list[int]:
        """The tokens whose bytes are just these."""
        return list(takewhile(lambda token: self.tokens[token] == text, self.starting(text)))

    def starting(self, text: bytes) -> Iterator[int]:
        """The tokens whose bytes start with these."""
        first = bisect_left(self._sorted, text, key=self.tokens.__getitem__)
        later = map(self._sorted.__getitem__, range(first, len(self._sorted)))
        return takewhile(lambda token: self.tokens[token].startswith(text), later)

    def text_of(self, token: int) -> bytes:
        """As the gateway spells it: a control token's name, and nothing for an unused id."""
        text = self.tokens[token].removeprefix(_CONTROL) or self.tokens[token]
        return b"" if text == b"<[%d]>" % token else text

    def _containing(self, text: bytes) -> list[int]:
        return [token for token in self._sorted if text in self.tokens[token]]

    def is_text(self, token: int) -> bool:
        return token < len(self.tokens) and not self.tokens[token].startswith(_CONTROL)

    def _bytes_of(self, token: int) -> bytes:
        text = self._tokenizer.decode_bytes([token])
        unused = text == b"<[%d]>" % token
        return _CONTROL + text if unused or self._tokenizer.is_special_token(token) else text


def _added_texts(definition: str) -> dict[int, str]:
    """Added tokens, whose letters llguidance would take for a byte-level vocabulary's bytes.

    One that the model has too is made of such bytes. SentencePiece's mark is a space anywhere.
    """
    parsed = json.loads(definition)
    return {
        added["id"]: added["content"]
        for added in parsed["added_tokens"]
        if not added["content"].isascii()
        and "▁" not in added["content"]
        and added["content"] not in parsed["model"]["vocab"]
    }
