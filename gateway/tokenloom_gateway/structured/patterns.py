r"""From a schema's pattern to a terminal for the inside of a JSON string that it matches.

Each character has one JSON encoding, never \u, so an additional property cannot spell the name of
a declared one.
"""

import json
import re
from enum import Enum
from functools import lru_cache
from itertools import groupby, takewhile
from typing import NamedTuple

from llguidance import regex_to_lark

from tokenloom.runtime.grammars import GrammarError
from tokenloom_gateway.structured import lark

_ESCAPED = {each: json.dumps(each)[2] for each in '"\\\b\f\n\r\t'}
_UNSAFE = r'"\\\x00-\x1f\x7f'
CHARACTER = rf'(?:[^{_UNSAFE}]|\\["\\bfnrt])'
RAW_CHARACTER = "(?s:.)"
ANYTHING = f"/{CHARACTER}*/"
_RAW = "="  # Passed down among a pattern's flags, where no pattern can set it.
_EMPTY, _NOTHING = '""', "[a&&b]"
_LONGEST_TERMINAL = 1 << 20

_ESCAPE = r"\\(?:[xuUpP]\{[^}]*\}|x\w{2}|u\w{4}|U\w{8}|[pP]\w|c[A-Za-z]|.)"
_PART = re.compile(
    r"(?P<flags>\(\?[a-zA-Z-]+\))|(?P<group>\((?:\?(?:<?[=!]|P?<[^>]*>|[a-zA-Z-]*:))?)"
    rf"|(?P<repeat>(?:[*+?]|\{{ *\d+ *(?:, *\d* *)?\}})\??)|{_ESCAPE}|.",
    re.ASCII | re.DOTALL,
)
# A "]" that comes first in a class is a member of it.
_CLASS_PART = re.compile(rf"(?P<opens>\[\^?\]?)|{_ESCAPE}|.", re.ASCII | re.DOTALL)
_FLAT_CLASS = re.compile(r"\[((?:\\.|[^\]\\])+)\]", re.DOTALL)
_SPACING = re.compile(r"(?:\s|#.*)*")
_SURROGATES = re.compile(r"(?:\\u[dD][89abAB]\w\w)(?:\\u[dD][c-fC-F]\w\w)", re.ASCII)


class Strictness(Enum):
    r"""How to read \d and \w, which are ASCII to JSON Schema and Unicode to many validators."""

    EXACT = 0  # As JSON Schema does.
    CERTAIN = 1  # What both readings match.
    POSSIBLE = -1  # At least what either matches, for a pattern that is negated.


class _Group(NamedTuple):
    """A group that holds an anchor or a look-ahead, which llguidance's regexes lack."""

    kind: str  # =, ! or nothing.
    choices: "list[list[_Part]]"


class _Anchor(Enum):
    START = "^"
    END = "$"


_Part = str | _Group | _Anchor
_ANCHORS = {"^": _Anchor.START, r"\A": _Anchor.START, "$": _Anchor.END, r"\z": _Anchor.END}


@lru_cache(64)
def terminal(pattern: str, strictness: Strictness, raw: bool = False) -> str:
    """The pattern may match anywhere in the string, which has no escapes if it is `raw`.

    Raises GrammarError.
    """
    parser = _Parser(pattern)
    whole = _Group("", parser.choices(_RAW * raw, strictness))
    if parser.at < len(pattern):
        raise GrammarError("a pattern is not valid: unopened group")
    first, later = (_followed([whole], ANYTHING, at_start) for at_start in (True, False))
    ways = [first] * (first != later) + [later and f"{ANYTHING} {later}"]
    either = _either(ways) or f"/{_NOTHING}/"
    return either.replace(ANYTHING, f"/{RAW_CHARACTER}*/") if raw else either


def matches(pattern: str, text: str) -> bool:
    spelled = json.dumps(text, ensure_ascii=False)
    if not lark.matches(f'"\\"" {ANYTHING} "\\""', spelled):
        raise GrammarError("a pattern applies to a name or a value that holds a control character")
    return lark.matches(f'"\\"" {terminal(pattern, Strictness.EXACT)} "\\""', spelled)


def _either(ways: list[str | None]) -> str | None:
    joined = " | ".join(filter(None, ways))
    if len(joined) > _LONGEST_TERMINAL:
        raise GrammarError(lark.TOO_COMPLEX)
    return f"({joined})" if joined else None


def _followed(parts: list[_Part], rest: str | None, at_start: bool) -> str | None:
    """The parts and then `rest`, up to the string's end. None if nothing can match."""
    leading = len(list(takewhile(_is_zero_width, parts)))
    for index, part in reversed(list(enumerate(parts))):
        first = at_start and index <= leading
        if rest is None:
            break
        if len(rest) > _LONGEST_TERMINAL:
            raise GrammarError(lark.TOO_COMPLEX)
        if isinstance(part, str):
            rest = f"/{part}/ {rest}"
        elif part is _Anchor.START:
            if at_start and not first:
                raise GrammarError("a pattern has ^ after its start")
            rest = rest if first else None
        elif part is _Anchor.END:
            rest = _EMPTY if rest in (ANYTHING, _EMPTY) else f"({rest} & {_EMPTY})"
        elif at_start and not first and _has_start(part):
            raise GrammarError("a pattern has ^ after its start")
        elif not part.kind:
            rest = _either([_followed(each, rest, first) for each in part.choices])
        elif ahead := _either([_followed(each, ANYTHING, first) for each in part.choices]):
            rest = f"({rest} & {'~' * (part.kind == '!')}{ahead})"
        elif part.kind == "=":
            rest = None
    return rest


def _is_zero_width(part: _Part) -> bool:
    return isinstance(part, _Anchor) or (isinstance(part, _Group) and bool(part.kind))


def _has_start(part: _Part) -> bool:
    if isinstance(part, _Group):
        return any(_has_start(each) for choice in part.choices for each in choice)
    return part is _Anchor.START


class _Parser:
    def __init__(self, pattern: str):
        self._pattern = pattern
        self.at = 0

    def choices(self, flags: str, strictness: Strictness) -> list[list[_Part]]:
        """Reads up to a closing parenthesis or the end."""
        choices: list[list[_Part]] = [[]]
        while (found := self._next(flags)) and found[0] != ")":
            text, parts, self.at = found[0], choices[-1], found.end()
            if text == "|":
                choices.append([])
            elif found["flags"]:
                flags = _with_flags(flags, text[2:-1])
            elif found["group"]:
                parts.append(self._group(text, flags, strictness))
            elif found["repeat"]:
                parts.append(_repeated(parts.pop() if parts else None, text))
            elif text in _ANCHORS:
                if "m" in flags:
                    raise GrammarError("a pattern has anchors for lines, which are not supported")
                parts.append(_ANCHORS[text])
            elif pair := _SURROGATES.match(self._pattern, found.start()):
                parts.append(json.loads(f'"{pair[0]}"'))
                self.at = pair.end()
            else:
                text = self._class(found.start()) if text == "[" else text
                parts.append(_character(text, flags, strictness))
        return list(map(_joined, choices))

    def _next(self, flags: str) -> re.Match[str] | None:
        if "x" in flags and (spacing := _SPACING.match(self._pattern, self.at)):
            self.at = spacing.end()
        return _PART.match(self._pattern, self.at)

    def _group(self, opening: str, flags: str, strictness: Strictness) -> _Part:
        if opening in ("(?<=", "(?<!"):
            raise GrammarError("a pattern has a look-behind, which is not supported")
        kind = opening[-1] if opening in ("(?=", "(?!") else ""
        flags = _with_flags(flags, opening[2:-1]) if opening.endswith(":") else flags
        choices = self.choices(flags, Strictness(-strictness.value) if kind == "!" else strictness)
        if self.at == len(self._pattern):
            raise GrammarError("a pattern is not valid: unclosed group")
        self.at += 1
        if kind or not all(isinstance(part, str) for parts in choices for part in parts):
            return _Group(kind, choices)
        return f"(?:{'|'.join(''.join(map(str, parts)) for parts in choices)})"

    def _class(self, start: int) -> str:
        depth = 0
        for part in _CLASS_PART.finditer(self._pattern, start):
            if not (depth := depth + bool(part["opens"]) - (part[0] == "]")):
                self.at = part.end()
                return self._pattern[start : self.at]
        if flat := _FLAT_CLASS.match(self._pattern, start):  # To JavaScript, "[" is a member.
            self.at = flat.end()
            members = (each[0] for each in _CLASS_PART.finditer(flat[1]))
            return "[" + "".join("\\" * each.startswith("[") + each for each in members) + "]"
        raise GrammarError("a pattern is not valid: unclosed character class")


def _with_flags(flags: str, change: str) -> str:
    on, _, off = change.partition("-")
    return "".join(sorted({*flags, *on} - {*off}))


def _joined(parts: list[_Part]) -> list[_Part]:
    joined: list[_Part] = []
    for plain, run in groupby(parts, lambda part: isinstance(part, str)):
        pieces = list(run)
        joined += ["".join(map(str, pieces))] if plain else pieces
    return joined


def _repeated(part: _Part | None, times: str) -> _Part:
    if part is None:
        raise GrammarError("a pattern is not valid: it repeats nothing")
    if isinstance(part, str):
        return (f"(?:{part})" if part[-1] in "*+?}" else part) + times.replace(" ", "")
    if times.startswith("?"):
        return _Group("", [[part], []])
    raise GrammarError("a pattern repeats an anchor or a look-ahead, which is not supported")


@lru_cache(4096)
def _character(text: str, flags: str, strictness: Strictness) -> str:
    """A regex for the spellings of a character, an escape or a class."""
    if text == "\\":
        raise GrammarError("a pattern ends with a lone backslash")
    if re.fullmatch(r"\\[1-9bBk]", text):
        raise GrammarError(f"a pattern has {text}; back-references and boundaries are unsupported")
    if text == ".":
        text = r"[\s\S]" if "s" in flags else r"[^\n]"
    elif len(text) == 1 or re.fullmatch(r"\\[\W_]", text):
        if text[-1].isprintable() and text[-1] not in _ESCAPED and "i" not in flags:
            return re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text[-1])
        text = rf"\x{{{ord(text[-1]):x}}}"
    members = regex_to_lark(text, "dw")
    if strictness is Strictness.CERTAIN and re.search(r"\\[DW]|\[\^.*\\[dw]", text):
        members = f"{members}&&{regex_to_lark(text, '')}"
    elif strictness is Strictness.POSSIBLE and re.search(r"\\[dw]", text):
        members += r"[^\x00-\x7f]"
    scope = "(?" + "".join(flag for flag in flags if flag in "ix") + ":"
    escapes = [
        letter
        for character, letter in _ESCAPED.items()
        if lark.matches(f"/{scope}[{members}])/", character)
    ]
    escaped = rf"|\\[{re.escape(''.join(escapes))}]" if escapes else ""
    spellings = f"(?:{scope}[[{members}]--[{_UNSAFE}]]){escaped})"
    if _RAW in flags:
        spellings = f"{scope}[{members}])"
    return _NOTHING if lark.is_empty(f"/{spellings}/") else spellings
