"""The one place where text becomes token ids."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.padding import pad_left
from tokenloom.runtime.tokenizer_loading import load_tokenizer
from tokenloom.v1.generation_pb2 import Chat
from tokenloom.v1.tokenizer_pb2 import EncodeItem, EncodeResponse
from tokenloom_tokenizer.chat import ChatError, ChatTemplate
from tokenloom_tokenizer.controls import ControlTokens


class Encoder:
    """Safe to share between threads: each mode has its own tokenizer, never reconfigured."""

    def __init__(self, folder: Path):
        self.card = read_card(folder)
        self._ordinary = load_tokenizer(folder)
        self.definition: str = self._ordinary.to_str()
        self._literal = Tokenizer.from_str(self.definition)
        self._literal.encode_special_tokens = True
        self._controls = ControlTokens(self._literal)
        self._template = ChatTemplate(folder)

    def encode(self, items: Sequence[EncodeItem]) -> EncodeResponse:
        rows: list[list[int]] = []
        refusals = {}
        for index, item in enumerate(items):
            try:
                rows.append(self._chat_ids(item.chat) if item.HasField("chat") else self._ids(item))
            except ChatError as error:
                rows.append([])
                refusals[index] = str(error)
        kept = [
            row[max(len(row) - item.keep_last, 0) :] if item.HasField("keep_last") else row
            for item, row in zip(items, rows, strict=True)
        ]
        return EncodeResponse(ids=pad_left(kept), full_lengths=map(len, rows), refusals=refusals)

    def _ids(self, item: EncodeItem) -> list[int]:
        tokenizer = self._literal if item.literal_special_tokens else self._ordinary
        return _encode(tokenizer, item.text, start_token=not item.continues)

    def _chat_ids(self, chat: Chat) -> list[int]:
        """The template writes the start token, so the tokenizer adds none."""
        text = self._template.render(chat, self._controls.mask)
        if not self._controls.is_masked(text):
            return _encode(self._ordinary, text, start_token=False)
        ids = _encode(self._literal, self._controls.unmask(text), start_token=False)
        return self._controls.restore(ids)


def _encode(tokenizer: Tokenizer, text: str, start_token: bool) -> list[int]:
    # Unlike `encode`, this releases the GIL and skips the offsets.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=start_token)[0].ids
    return ids
