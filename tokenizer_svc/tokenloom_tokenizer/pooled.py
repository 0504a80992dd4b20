"""Token ids for a text to embed or a pair to rerank, as sentence-transformers makes them."""

from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from tokenloom.runtime.pooling_config import Pooling
from tokenloom.v1.tokenizer_pb2 import EncodeItem, PooledReport

# Takes messages by their roles and texts, and what makes a content of a text.
Render = Callable[[list[tuple[str, str]], Callable[[str], Any]], list[int]]


class PooledTokens(NamedTuple):
    ids: list[int]
    length: int  # Before any were cut to fit.
    report: PooledReport


class PooledEncoder:
    def __init__(self, pooling: Pooling, tokenizer: Tokenizer, render: Render):
        self._pooling, self._tokenizer, self._render = pooling, tokenizer, render

    @cached_property
    def _cutting(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = self._tokenizer.encode_special_tokens
        tokenizer.enable_truncation(self._pooling.length, strategy="longest_first")
        return tokenizer

    def encode(self, item: EncodeItem) -> PooledTokens:
        own, report = item.pooled, PooledReport()
        texts = [item.text, own.document] if own.HasField("document") else [item.text]
        if own.document_tokens:
            texts[-1] = self._start_of(whole := texts[-1], own.document_tokens)
            report.truncated = texts[-1] != whole
        prompt, *texts = (
            t.lower() if self._pooling.lower_case else t for t in (own.prompt, *texts)
        )
        if self._pooling.message_format:
            length = len(ids := self._through_template(prompt, texts))
            if own.truncate and length > self._pooling.length:
                ending = self._ending(prompt, texts)[: self._pooling.length]
                ids = ids[: self._pooling.length - len(ending)] + ending
        else:
            given = (prompt + texts[0], texts[1]) if len(texts) > 1 else prompt + texts[0]
            length = len(encoding := self._tokenizer.encode_batch_fast([given])[0])
            if own.truncate and length > self._pooling.length:
                encoding = self._cutting.encode_batch_fast([given])[0]
            ids, types = encoding.ids, encoding.type_ids
            report.second_from = types.index(1) if 1 in types else 0
        report.truncated |= len(ids) < length
        return PooledTokens(ids, length, report)

    def _start_of(self, text: str, tokens: int) -> str:
        offsets = self._tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets
        return text[: offsets[tokens - 1][1]] if len(offsets) > tokens else text

    def _through_template(self, prompt: str, texts: list[str]) -> list[int]:
        roles = ("query", "document") if len(texts) > 1 else ("user",)
        messages = [("system", prompt)] * bool(prompt) + list(zip(roles, texts, strict=True))
        if self._pooling.message_format == "flat":
            return self._render(messages, str)
        return self._render(messages, lambda text: [{"type": "text", "text": text}])

    def _ending(self, prompt: str, texts: list[str]) -> list[int]:
        """What the template writes after the last text, which a cut must keep."""
        one, other = (self._through_template(prompt, [*texts[:-1], each]) for each in "ab")
        pairs = zip(reversed(one), reversed(other), strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
