"""Keeps a chat's content as text while its template's control tokens stay control tokens.

Content is masked before the template sees it, so each control token in the rendered text is the
template's own. Those are then swapped for aliases that no caller can guess, the content is put
back, and the whole is tokenized in one piece by a tokenizer that knows only the aliases.
"""

import hashlib
import re
import secrets
from functools import partial

from tokenizers import AddedToken, Tokenizer

from tokenloom.runtime.chat_formats import REASONING_FORMATS, TOOL_FORMATS
from tokenloom_tokenizer.conversation import ChatError, Masks

_DIGITS = 7  # Of a code point.
_OF_CALLS = {marker for each in TOOL_FORMATS.values() for marker in each.markers}
_OF_REASONING = {marker for each in REASONING_FORMATS.values() for marker in each.markers}


def mark_for(request: bytes) -> str:
    """Digits, which pass through any filter. Only the request decides them, yet lacks them."""
    return f"{int.from_bytes(hashlib.sha256(request).digest()[:16]):039}"


def _any_of(spellings: set[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


class _Masker:
    def __init__(self, spellings: set[str], in_tags: bool = False):
        """`in_tags` is for text that a template may write as a tag, as some do a schema's keys."""
        self._tag = re.compile(_any_of(spellings if in_tags else set()))
        self._ahead = re.compile(f"(?={_any_of(spellings)})")
        # One that a message ends in the middle of could be completed by the next message.
        self._starts = {each[:end] for each in spellings for end in range(1, len(each))}
        self._longest = max(map(len, spellings), default=0)

    def __call__(self, content: str, mark: str) -> str:
        """Hides the first character of every spelling, also where two overlap."""
        end = len(content.rstrip())
        tail = range(max(end - self._longest, 0), end)
        hidden = {start for start in tail if content[start:end] in self._starts}
        hidden |= {match.start() for match in self._ahead.finditer(content)}
        start = content[: self._longest]
        if content and (self._tag.match(f"<{start}>") or self._tag.match(f"</{start}>")):
            hidden.add(0)
        pieces: list[str] = []
        done = 0
        for at in sorted(hidden):
            pieces += content[done:at], f"{mark}{ord(content[at]):0{_DIGITS}}"
            done = at + 1
        return "".join(pieces) + content[done:]


class ControlTokens:
    """They are the special tokens, and the markers of reasoning and of tool calls."""

    def __init__(self, literal: Tokenizer):
        """`literal` reads special tokens as text. It gains the aliases, unless a copy has to."""
        added, markers = literal.get_added_tokens_decoder(), _OF_CALLS | _OF_REASONING
        controls = {id_: t for id_, t in added.items() if t.special or t.content in markers}
        if plain := [token.content for token in controls.values() if not token.special]:
            literal = Tokenizer.from_str(literal.to_str())
            literal.add_special_tokens([AddedToken(each, normalized=False) for each in plain])
            literal.encode_special_tokens = True
        self.tokenizer = literal
        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"<{secret}:{id_}>" for id_, token in controls.items()}
        literal.add_tokens(
            [
                AddedToken(
                    self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for t in controls.values()
            ]
        )
        self._ids = {literal.token_to_id(self._aliases[t.content]): i for i, t in controls.items()}
        every = set(self._aliases)
        self._whole = re.compile(_any_of(every))
        special = every - set(plain)
        self._maskers = _Masker(special), _Masker(special | every & _OF_CALLS), _Masker(every, True)

    def masks(self, mark: str) -> Masks:
        return Masks(*(partial(masker, mark=mark) for masker in self._maskers))

    def unmask(self, text: str, mark: str) -> str:
        first, *rest = self._whole.sub(lambda match: self._aliases[match[0]], text).split(mark)
        try:
            return first + "".join(chr(int(part[:_DIGITS])) + part[_DIGITS:] for part in rest)
        except ValueError:
            raise ChatError("the model's chat template cuts a control token's spelling") from None

    def restore(self, ids: list[int]) -> list[int]:
        return [self._ids.get(token, token) for token in ids]
