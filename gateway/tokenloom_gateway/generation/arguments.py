"""Reads a call's arguments as they are made, and gives them as JSON. A grammar has held them."""

import json
import re
from abc import ABC, abstractmethod

from tokenloom.runtime.chat_formats import gemma4, qwen_xml
from tokenloom.runtime.outline import safe_length
from tokenloom_gateway.structured.checkers import ArgumentKinds

_JSON_PART = re.compile(r'\\.|["{}]', re.DOTALL)
_NUMBER = re.compile(qwen_xml.NUMBER)
_NUMBER_SO_FAR = re.compile(r"[-0-9][-+.0-9eE]*")


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ArgumentReader(ABC):
    begins = r"(?=\{)"  # A regex for what shows that the arguments have begun.

    def __init__(self, kinds: ArgumentKinds):
        self.done = False
        self.rest = ""  # What has not been read. Once it is done, what follows the arguments.
        self._kinds = kinds

    def push(self, text: str) -> str:
        """Returns more of the JSON. How the text is divided makes no difference to the whole."""
        self.rest += text
        pieces = []
        while not self.done and (piece := self._step()) is not None:
            pieces.append(piece)
        return "".join(pieces)

    @abstractmethod
    def _step(self) -> str | None:
        """None if it needs more text."""

    def _take(self, length: int) -> str:
        taken, self.rest = self.rest[:length], self.rest[length:]
        return taken

    def _up_to(self, end: str) -> tuple[str, bool]:
        """Takes what comes before `end`, and that too once it has come."""
        if (at := self.rest.find(end)) < 0:
            return self._take(safe_length(self.rest, end)), False
        return self._take(at + len(end))[:at], True


class _Json(ArgumentReader):
    _depth, _quoted = 0, False

    def _step(self) -> str | None:
        if not (part := _JSON_PART.search(self.rest)):
            return self._take(len(self.rest.removesuffix("\\"))) or None
        if part[0] == '"':
            self._quoted = not self._quoted
        elif not self._quoted:
            self._depth += 1 if part[0] == "{" else -1
            self.done = not self._depth
        return self._take(part.end())


class _Gemma(ArgumentReader):
    _PART = re.compile(r" *(?:([{}\[\],:])|([^{}\[\],:< ][^{}\[\],:]*)(?=[,:}\]]))")
    _open, _quoted, _naming = "", False, False  # `_open` has a bracket for each container.

    def _step(self) -> str | None:
        if self._quoted:
            text, ended = self._up_to(gemma4.QUOTE)
            self._quoted = not ended
            return _escaped(text) + '"' * ended or None
        if (unspaced := self.rest.lstrip(" ")).startswith(gemma4.QUOTE):
            self.rest, self._quoted = unspaced.removeprefix(gemma4.QUOTE), True
            return '"'
        if not (part := self._PART.match(self.rest)):
            return None
        self._take(part.end())
        if word := part[2]:
            return f'"{_escaped(word)}"' if self._naming else word.replace("None", "null")
        sign = part[1]
        self._open = self._open[:-1] if sign in "}]" else self._open + sign * (sign in "{[")
        self._naming = sign in "{," and self._open.endswith("{")
        self.done = not self._open
        return sign + " " * (sign in ",:")


class _Xml(ArgumentReader):
    """A value is a string, unless it reads as another kind that its argument may be."""

    begins = ""
    _NEXT = re.compile(rf"\n?(?:</|{qwen_xml.BEFORE_NAME}(.*?){qwen_xml.AFTER_NAME})", re.DOTALL)
    _count = -1  # Of the arguments so far. -1 before the opening brace.
    _allowed: frozenset[str] | None = None  # Set within a value: its kinds.
    _quoted: bool | None = None  # Set once the value is known to be a string, or not to be.

    def _step(self) -> str | None:
        if self._count < 0:
            self._count = 0
            return "{"
        if self._allowed is None:
            return self._name()
        if self._quoted is None:
            return self._decide(self._allowed)
        text, ended = self._up_to(qwen_xml.AFTER_VALUE)
        piece = _escaped(text) + '"' * ended if self._quoted else text
        if ended:
            self._allowed = self._quoted = None
        return piece if piece or ended else None

    def _name(self) -> str | None:
        if not (found := self._NEXT.match(self.rest)):
            return None
        self._take(found.end())
        if (name := found[1]) is None:
            self.done = True
            return "}"
        self._count += 1
        self._allowed = self._kinds[name if name in self._kinds else None]
        return f'{", " * (self._count > 1)}"{_escaped(name)}": '

    def _decide(self, kinds: frozenset[str]) -> str | None:
        if "string" not in kinds and _is_container(self.rest, kinds):
            self._quoted = False
            return ""
        text, end, _ = self.rest.partition(qwen_xml.AFTER_VALUE)
        if end and (value := _other_value(text, kinds)):
            self._take(len(text + end))
            self._allowed = None
            return value
        if not end and _may_be_other(text[: safe_length(text, qwen_xml.AFTER_VALUE)], kinds):
            return None
        self._quoted = True
        return '"'


def _is_container(text: str, kinds: frozenset[str]) -> bool:
    return {"[": "array", "{": "object"}.get(text[:1]) in kinds


def _may_be_other(start: str, kinds: frozenset[str]) -> bool:
    number = kinds & {"integer", "fraction"} and _NUMBER_SO_FAR.fullmatch(start)
    word = any(each.startswith(start) for each in qwen_xml.words(kinds))
    return bool(number or word or _is_container(start, kinds)) if start else kinds != {"string"}


def _other_value(text: str, kinds: frozenset[str]) -> str | None:
    """As JSON. None if it is a string."""
    if kinds & {"integer", "fraction"} and _NUMBER.fullmatch(text):
        return text
    if not _is_container(text, kinds):
        return qwen_xml.words(kinds).get(text)
    try:
        json.loads(text, parse_constant=int)  # Which refuses NaN.
    except (ValueError, RecursionError):
        return None
    return text


READERS: dict[str, type[ArgumentReader]] = {"json": _Json, "xml": _Xml, "gemma": _Gemma}
