"""Writes a grammar in llguidance's dialect of Lark, and asks llguidance about its terminals."""

import json
import re
from collections import defaultdict
from functools import cache, lru_cache
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tokenloom.runtime.grammars import DEAD_END, GrammarError, reworded

# An embedded %json shares the lexer of the grammar around it only if they skip spaces alike.
_OPTIONS = '%llguidance {"ignore_once": true}'
_SYMBOL = re.compile(r"\b[rTj]\d+\b")
_MOST_CHOICES = 200_000
_LONGEST_GRAMMAR = 2 << 20  # Each row carries a copy.
MOST_UNORDERED = 63
TOO_COMPLEX = "it allows too many combinations to compile; simplify it"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Member(NamedTuple):
    symbols: str
    required: bool
    repeats: bool


class Rules:
    """A rule's choices are sequences of symbols. Text appears only in terminals."""

    def __init__(self) -> None:
        self._choices: dict[str, list[str]] = {}
        self._by_choices: dict[tuple[str, ...], str] = {}
        self._terminals: dict[str, str] = {}
        self._unordered: dict[str, tuple[list[Member], str]] = {}
        self._size = 0

    def terminal(self, expression: str) -> str:
        kind = "j" if expression.startswith(("%json", "<[")) else "T"
        return self._terminals.setdefault(expression, f"{kind}{len(self._terminals)}")

    def reserve(self) -> str:
        """A rule to be defined later, so that it can refer to itself."""
        self._choices[name := f"r{len(self._choices)}"] = []
        return name

    def define(self, name: str, choices: list[str]) -> None:
        self._choices[name] = list(dict.fromkeys(choices))
        self._size += len(choices)
        if self._size > _MOST_CHOICES:
            raise GrammarError(TOO_COMPLEX)

    def rule(self, choices: list[str]) -> str:
        if (key := tuple(choices)) not in self._by_choices:
            self._by_choices[key] = self.reserve()
            self.define(self._by_choices[key], choices)
        return self._by_choices[key]

    def unordered(self, members: list[Member], separator: str) -> str:
        """A rule for one or more of the members, in any order. There may be MOST_UNORDERED."""
        required = " ".join(each.symbols for each in members if each.required)
        # These choices only decide whether it is productive.
        choices = [required] if required else [each.symbols for each in members]
        self.define(name := self.reserve(), choices)
        members = sorted(members, key=lambda each: (not each.required, each.repeats))
        self._unordered[name] = members, separator
        return name

    def productive(self) -> set[str]:
        """The symbols that match some text."""
        missing, users = {}, defaultdict(list)
        for name, choices in self._choices.items():
            for choice in choices:
                missing[name, choice] = needs = set(_SYMBOL.findall(choice))
                for symbol in needs:
                    users[symbol].append((name, choice))
        empty = [name for (name, _), needs in missing.items() if not needs]
        found = set(queue := list(dict.fromkeys((*self._terminals.values(), *empty))))
        for symbol in queue:
            for name, choice in users[symbol]:
                missing[name, choice].remove(symbol)
                if not missing[name, choice] and name not in found:
                    found.add(name)
                    queue.append(name)
        return found

    def text(self, start: str, productive: set[str]) -> str:
        """Omits unproductive choices, which an answer could begin and never finish."""
        lines, queue, reached = [_OPTIONS, f"start: {start}"], [start], {start}
        bodies = {name: expression for expression, name in self._terminals.items()}

        def is_productive(symbols: str) -> bool:
            return productive.issuperset(_SYMBOL.findall(symbols))

        for name in queue:
            if name not in bodies:
                if name in self._unordered:
                    members, separator = self._unordered[name]
                    members = [each for each in members if is_productive(each.symbols)]
                    bodies[name] = _in_any_order(name, members, separator)
                else:
                    bodies[name] = " | ".join(filter(is_productive, self._choices[name]))
                symbols = dict.fromkeys(_SYMBOL.findall(bodies[name]))
                queue += [symbol for symbol in symbols if symbol not in reached]
                reached.update(symbols)
            lines.append(f"{name}: {bodies[name]}")
        if sum(map(len, lines)) > _LONGEST_GRAMMAR:
            raise GrammarError(TOO_COMPLEX)
        return "\n".join(lines)


def _in_any_order(name: str, members: list[Member], separator: str) -> str:
    """The rule's body, and two rules whose parameter has a bit for each member that has come."""
    choices = [
        f"{each.symbols} {name}_then::"
        + ("_" if each.repeats else f"set_bit({bit}) %if bit_clear({bit})")
        for bit, each in enumerate(members)
    ]
    more = "" if members[-1].repeats else f" %if not(is_ones([0:{len(members)}]))"
    required = sum(each.required for each in members)
    enough = f" %if is_ones([0:{required}])" if required else ""
    return (
        f"{name}_next::0x0\n{name}_next::_: {' | '.join(choices)}\n"
        f'{name}_then::_: {separator} {name}_next::_{more} | ""{enough}'
    )


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


@lru_cache(256)
def _compiled(expression: str) -> LLMatcher | None:
    grammar, limits = f"start: T\nT: {expression}", LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(_bytes(), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if matcher.is_error() and (problem := reworded(matcher.get_error())) != DEAD_END:
        raise GrammarError(problem)
    return None if matcher.is_error() else matcher


def is_empty(expression: str) -> bool:
    """Whether no text matches the terminal. Raises GrammarError if it is malformed."""
    return _compiled(expression) is None


def matches(expression: str, text: str) -> bool:
    tokens, matcher = [*text.encode(), _bytes().eos_token], _compiled(expression)
    return matcher is not None and matcher.validate_tokens(tokens) == len(tokens)
