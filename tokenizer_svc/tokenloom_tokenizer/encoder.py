"""The one place where text becomes token ids."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.padding import pad_left
from tokenloom.v1.tokenizer_pb2 import EncodeItem, EncodeResponse
from tokenloom_tokenizer.loading import load_tokenizer


class Encoder:
    """Safe to share between threads: each mode has its own tokenizer, never reconfigured."""

    def __init__(self, folder: Path):
        self.card = read_card(folder)
        self._ordinary = load_tokenizer(folder)
        self.definition: str = self._ordinary.to_str()
        self._literal = Tokenizer.from_str(self.definition)
        self._literal.encode_special_tokens = True

    def encode(self, items: Sequence[EncodeItem]) -> EncodeResponse:
        rows = [self._ids(item) for item in items]
        kept = [
            row[max(len(row) - item.keep_last, 0) :] if item.HasField("keep_last") else row
            for item, row in zip(items, rows, strict=True)
        ]
        return EncodeResponse(ids=pad_left(kept), full_lengths=[len(row) for row in rows])

    def _ids(self, item: EncodeItem) -> list[int]:
        tokenizer = self._literal if item.literal_special_tokens else self._ordinary
        # Unlike `encode`, this releases the GIL and skips the offsets.
        ids: list[int] = tokenizer.encode_batch_fast([item.text])[0].ids
        return ids
