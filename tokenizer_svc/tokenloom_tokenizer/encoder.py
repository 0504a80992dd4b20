"""The one place where text becomes token ids."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokenloom.runtime.checkpoint import read_card_and_tokenizer, read_template
from tokenloom.runtime.padding import pad_left
from tokenloom.runtime.tokenizer_loading import splits_special_tokens
from tokenloom.v1.generation_pb2 import TOOL_MODE_NONE
from tokenloom.v1.tokenizer_pb2 import (
    AnswerFormats,
    ChatReport,
    EncodeItem,
    EncodeResponse,
    PooledReport,
)
from tokenloom_tokenizer.chat import ChatTemplate, Clock
from tokenloom_tokenizer.controls import ControlTokens, mark_for
from tokenloom_tokenizer.conversation import ChatError, Conversation
from tokenloom_tokenizer.pooled import PooledEncoder

_PIECE_CHARACTERS = 1 << 15
_CUT_TOKENS = 64  # More than cutting a text in two adds to its tokens.
_USUAL_CHARACTERS = 8  # To a token, at most. Text that is no longer is not worth counting first.


@dataclass(frozen=True)
class _Tokens:
    ids: list[int]
    length: int  # Before any were dropped.
    counted: bool = True  # If not, there are no ids, and at least `length` tokens.


class Encoder:
    """Safe to share between threads: each mode has its own tokenizer, never reconfigured."""

    def __init__(self, folder: Path, chat_template: Path | None = None):
        self.card, self._ordinary = read_card_and_tokenizer(folder, chat_template)
        pooling = self.card.pooling
        self.definition: str = self._ordinary.to_str()
        self._literal = Tokenizer.from_str(self.definition)
        self._literal.encode_special_tokens = True
        self._for_text = self._literal if splits_special_tokens(folder) else self._ordinary
        self._template = ChatTemplate(folder, "" if pooling else read_template(chat_template))
        self._controls = ControlTokens(self._literal)
        self._pooled = pooling and PooledEncoder(pooling, self._for_text, self._messages)
        tools, reasoning = self._template.tools.format, self._template.reasoning
        self._formats = AnswerFormats(
            tools=tools.name if tools else "",
            reasoning=reasoning.name if reasoning else "",
            opens_reasoning=self._template.opens_reasoning,
        )

    def encode(self, items: Sequence[EncodeItem]) -> EncodeResponse:
        response, rows = EncodeResponse(), []
        for index, item in enumerate(items):
            try:
                if item.HasField("chat"):
                    tokens, report = self._chat(item)
                    response.chats[index].CopyFrom(report)
                elif item.HasField("pooled"):
                    tokens = self._to_pool(item, response.pooled[index])
                else:
                    tokens = self._text(item)
            except ChatError as error:
                tokens, response.refusals[index] = _Tokens([], 0), str(error)
            rows.append(tokens.ids if len(tokens.ids) <= _limit(item) else [])
            response.full_lengths.append(tokens.length)
            if not tokens.counted:
                response.uncounted.append(index)
        response.ids.CopyFrom(pad_left(rows))
        return response

    def _text(self, item: EncodeItem) -> _Tokens:
        tokenizer = self._literal if item.literal_special_tokens else self._for_text
        # Where a token begins can depend on all the text before it, so the end needs the whole.
        limit = sys.maxsize if _truncates(item) else _limit(item)
        tokens = _encode(tokenizer, item.text, limit, start_token=not item.continues)
        return _Tokens(tokens.ids[-item.keep_last :], tokens.length) if _truncates(item) else tokens

    def _to_pool(self, item: EncodeItem, report: PooledReport) -> _Tokens:
        assert self._pooled
        own = item.pooled
        if not own.truncate:
            text = item.text + ("" if own.document_tokens else own.document)
            if least := _too_many(self._for_text, text, _limit(item)):
                return _Tokens([], least, counted=False)
        ids, length, found = self._pooled.encode(item)
        report.CopyFrom(found)
        return _Tokens(ids, length)

    def _messages(self, texts: list[tuple[str, str]], content: Callable[[str], Any]) -> list[int]:
        assert self.card.pooling
        mark = mark_for(repr(texts).encode())
        masked = self._controls.masks(mark).every
        messages = [{"role": role, "content": content(masked(text))} for role, text in texts]
        text = self._template.render_plainly(messages, self.card.pooling.template_arguments)
        return self._rendered(text, mark, sys.maxsize).ids

    def _chat(self, item: EncodeItem) -> tuple[_Tokens, ChatReport]:
        mark, clock = mark_for(item.chat.SerializeToString(deterministic=True)), Clock(item.time)
        chat = Conversation.read(item.chat, self._controls.masks(mark))
        if item.chat.tool_choice.mode == TOOL_MODE_NONE:
            chat = replace(chat, tools=[])  # A model that sees them would try to call one.

        def without(turns: int) -> _Tokens:
            text = self._template.render(chat.without(turns), clock)
            return self._rendered(text, mark, item.keep_last if _truncates(item) else _limit(item))

        tokens = without(0)
        if _truncates(item) and tokens.length > item.keep_last:
            tokens = _Tokens(_last_turns(without, len(chat.turns), item.keep_last), tokens.length)
        return tokens, ChatReport(time=clock.stamp, continued=chat.continued, formats=self._formats)

    def _rendered(self, text: str, mark: str, limit: int) -> _Tokens:
        """The template writes the start token, so the tokenizer adds none."""
        if mark not in text:
            return _encode(self._ordinary, text, limit, start_token=False)
        text = self._controls.unmask(text, mark)
        tokens = _encode(self._controls.tokenizer, text, limit, start_token=False)
        return _Tokens(self._controls.restore(tokens.ids), tokens.length, tokens.counted)


def _limit(item: EncodeItem) -> int:
    return item.limit if item.HasField("limit") else sys.maxsize


def _truncates(item: EncodeItem) -> bool:
    """Keeping more than is of use cannot help."""
    return 0 < item.keep_last <= _limit(item)


def _last_turns(without: Callable[[int], _Tokens], turns: int, most: int) -> list[int]:
    """The ids of the chat less as few of its oldest turns as leaves it no more than `most`."""
    dropped = bisect_left(range(turns), True, 1, key=lambda count: without(count).length <= most)
    tokens = without(min(dropped, turns - 1))
    if tokens.length > most:
        raise ChatError(
            f"the system message and the last turn alone have {'' if tokens.counted else 'over '}"
            f"{tokens.length} tokens, and truncate_prompt_tokens is {most}; a chat loses only "
            "whole turns, so shorten them"
        )
    return tokens.ids


def _encode(tokenizer: Tokenizer, text: str, limit: int, start_token: bool) -> _Tokens:
    if least := _too_many(tokenizer, text, limit):
        return _Tokens([], least, counted=False)
    ids = _ids(tokenizer, text, start_token)
    return _Tokens(ids, len(ids))


def _too_many(tokenizer: Tokenizer, text: str, limit: int) -> int:
    """The tokens of a long text's first pieces, as soon as those are more than `limit`. Else 0."""
    if len(text) > max(limit * _USUAL_CHARACTERS, _PIECE_CHARACTERS):
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            count += max(len(_ids(tokenizer, piece, start_token=False)) - _CUT_TOKENS, 0)
            if count > limit:
                return count
    return 0


def _ids(tokenizer: Tokenizer, text: str, start_token: bool) -> list[int]:
    # Unlike `encode`, this releases the GIL and skips the offsets.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=start_token)[0].ids
    return ids
