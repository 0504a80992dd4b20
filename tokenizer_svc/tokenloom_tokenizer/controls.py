"""Keeps a chat's content as text while its template's control tokens stay control tokens.

Content is masked before the template sees it, so each control token in the rendered text is the
template's own. Those are then swapped for aliases that no caller can guess, the content is put
back, and the whole is tokenized in one piece by a tokenizer that knows only the aliases.
"""

import hashlib
import re
import secrets

from tokenizers import AddedToken, Tokenizer

from tokenloom_tokenizer.conversation import ChatError

_DIGITS = 7  # Of a code point.


def mark_for(request: bytes) -> str:
    """Digits, which pass through any filter. Only the request decides them, yet lacks them."""
    return f"{int.from_bytes(hashlib.sha256(request).digest()[:16]):039}"


def _any_of(spellings: set[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


class ControlTokens:
    def __init__(self, literal: Tokenizer):
        """Adds the aliases to `literal`, a tokenizer that reads control tokens as text."""
        secret = secrets.token_hex(16)
        controls = {id_: t for id_, t in literal.get_added_tokens_decoder().items() if t.special}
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
        whole = set(self._aliases)
        self._whole = re.compile(_any_of(whole))
        self._ahead = re.compile(f"(?={_any_of(whole)})")
        # One that a message ends in the middle of could be completed by the next message.
        self._starts = {spelling[:end] for spelling in whole for end in range(1, len(spelling))}
        self._longest = max(map(len, whole), default=0)

    def mask(self, content: str, mark: str) -> str:
        """Hides the first character of every spelling, also where two overlap."""
        end = len(content.rstrip())
        tail = range(max(end - self._longest, 0), end)
        hidden = {start for start in tail if content[start:end] in self._starts}
        hidden |= {match.start() for match in self._ahead.finditer(content)}
        pieces: list[str] = []
        done = 0
        for start in sorted(hidden):
            pieces += content[done:start], f"{mark}{ord(content[start]):0{_DIGITS}}"
            done = start + 1
        return "".join(pieces) + content[done:]

    def unmask(self, text: str, mark: str) -> str:
        first, *rest = self._whole.sub(lambda match: self._aliases[match[0]], text).split(mark)
        try:
            return first + "".join(chr(int(part[:_DIGITS])) + part[_DIGITS:] for part in rest)
        except ValueError:
            raise ChatError("the model's chat template cuts a control token's spelling") from None

    def restore(self, ids: list[int]) -> list[int]:
        return [self._ids.get(token, token) for token in ids]
