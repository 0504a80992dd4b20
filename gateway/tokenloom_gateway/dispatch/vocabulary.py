"""A model's vocabulary: the text and the bytes that token ids spell."""

import json
import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_ANCHOR_SEARCH = 64
# A byte-level vocabulary spells a visible byte as itself, and the others from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}
_LETTER_OF = {byte: letter for letter, byte in _BYTE_OF.items()}


class Vocabulary:
    def __init__(self, definition: str):
        self.definition = definition
        self._tokenizer = Tokenizer.from_str(definition)
        added = self._tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {entry.content: token for token, entry in added.items()}
        self.bytes_of = cache(self._bytes_of)
        # What whole tokens add after any whole token, for those met so far.
        self.whole_texts: dict[int, str] = {}
        decoder = self._tokenizer.decoder
        self._joins = bool(decoder) and _only_joins(json.loads(decoder.__getstate__()))
        self._special = frozenset(token for token, entry in added.items() if entry.special)
        self._respelt = self._respell({token: entry.content for token, entry in added.items()})
        # Of each spelling, with a last 0 for ids that only pad the model's vocabulary.
        spellings = map(self.spelling, range(self._tokenizer.get_vocab_size() + 1))
        self._lengths = np.array([len(spelling or "") for spelling in spellings], np.int32)

    def _respell(self, added: dict[int, str]) -> dict[int, str]:
        """An added token is plain text, but a byte-level decoder would read "ø" as one byte."""
        decoder, model = self._tokenizer.decoder, self._tokenizer.model
        if not decoder or decoder.decode([_LETTER_OF[0]]) != "\0":
            return {}
        return {
            token: "".join(_LETTER_OF[byte] for byte in text.encode())
            for token, text in added.items()
            # One that the model has too is made of bytes, wherever it is generated.
            if not text.isascii() and model.token_to_id(text) != token
        }

    def spelt_length(self, ids: Sequence[int]) -> int:
        """About as many characters as the ids decode to, or more."""
        return int(self._lengths.take(np.array(ids, np.int64), mode="clip").sum())

    @cached_property
    def plain_text(self) -> list[int]:
        """A stand-in for the prompt, after which an answer keeps its leading space."""
        ids: list[int] = self._tokenizer.encode("a", add_special_tokens=False).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        if self._has_respelt(ids):
            spellings = filter(None, map(self.spelling, ids))
            return str(self._tokenizer.decoder.decode(list(spellings)))
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def _has_respelt(self, ids: Sequence[int]) -> bool:
        return bool(self._respelt) and not self._respelt.keys().isdisjoint(ids)

    def decode_all(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Unlike `decode`, this releases the GIL."""
        texts: list[str] = self._tokenizer.decode_batch(rows, skip_special_tokens=False)
        pairs = zip(rows, texts, strict=True)
        return [self.decode(ids) if self._has_respelt(ids) else text for ids, text in pairs]

    def spelling(self, token: int) -> str | None:
        """None for an id that only pads the model's vocabulary."""
        spelling: str | None = self._respelt.get(token) or self._tokenizer.id_to_token(token)
        return spelling

    def learn_whole_text(self, token: int) -> None:
        """Call it only for a token that has a spelling, and is no fallback byte."""
        alone = self.decode([token])
        if self._joins and REPLACEMENT not in alone:
            self.whole_texts[token] = self.decode([token, token])[len(alone) :]

    def drops_space(self, token: int) -> bool:
        """Whether it has a space in front, except as a text's first token."""
        return self.bytes_of(token).startswith(b" ") and not self.decode([token]).startswith(" ")

    def _bytes_of(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be a part of a character."""
        spelling, alone = self.spelling(token) or "", self.decode([token])
        if REPLACEMENT in alone and BYTE_TOKEN.fullmatch(spelling):
            return bytes([int(spelling[3:5], 16)])
        if REPLACEMENT in alone and all(letter in _BYTE_OF for letter in spelling):
            return bytes(_BYTE_OF[letter] for letter in spelling)
        return self.decode([token, token])[len(alone) :].encode()

    def anchor(self, prompt: Sequence[int]) -> list[int]:
        """A whole token of the prompt for the answer to be decoded after.

        SentencePiece drops the space in front of a text's first word. After ordinary text that
        space belongs to the answer; after a control token a new text does begin.
        """
        for token in reversed(prompt[-_ANCHOR_SEARCH:]):
            if token in self._special:
                break
            spelling = self.spelling(token) or "<0x00>"
            if not BYTE_TOKEN.fullmatch(spelling) and REPLACEMENT not in self.decode([token]):
                return [token]
        return []


def _only_joins(decoder: dict[str, Any]) -> bool:
    """Whether a whole token reads the same after any other, which is so for nearly all decoders."""
    fused = False
    for step in decoder.get("decoders", [decoder]):
        if step["type"] == "Strip":
            if step["start"] > 1 or step["stop"]:
                return False
        elif step["type"] in ("ByteLevel", "Fuse"):
            fused = True
        elif fused or step["type"] not in ("Replace", "Metaspace", "ByteFallback"):
            return False
    return True
