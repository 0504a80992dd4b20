"""What a family declares. Its grammar, its parser and its history are all made from this.

A *marker* is a piece of a format that the family's tokenizer has as one token. Only that token
counts as the marker. With a tokenizer that lacks it, the marker is its text.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

NAME, ARGUMENTS, ID = "\1", "\2", "\3"  # The holes in a layout.
NAME_PATTERN, ID_PATTERN = "[A-Za-z0-9_.:/-]+", "[A-Za-z0-9]{9}"
Message = dict[str, Any]  # As transformers gives one to a template.


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    markers: tuple[str, ...]  # A template that has the first has this format.
    opening: str
    closing: str
    before_closing: str = "\n"  # Written when the budget ends the reasoning.
    # For a family that wraps each part of an answer as a message of its own:
    next_message: str = ""
    answer_opening: str = ""
    remark_opening: str = ""  # Of text that calls may follow.


THINK = ReasoningFormat("think", ("</think>", "<think>"), "<think>", "</think>")


@dataclass(frozen=True)
class ToolFormat:
    name: str
    markers: tuple[str, ...]
    layouts: tuple[str, ...]  # The ways to write one call. Templates use the first.
    opening: str = ""  # It begins calls after any text. Others can only begin the answer.
    syntax: Literal["json", "xml", "gemma"] = "json"  # Of the arguments.
    before: tuple[str, ...] = ("",)  # The ways to begin the list of calls.
    between: str | None = ""  # None: an answer has one call at most.
    after: str = ""
    ending: str = ""  # A marker that follows the calls, and is usually one of the end tokens.
    around_result: tuple[str, str] = ("", "")  # For a template that shows a result bare.
    adapt: Callable[[Message], Message] = dict  # Makes a message fit the family's templates.
    adapt_tool: Callable[[dict[str, Any]], dict[str, Any]] = dict  # Likewise, a tool.

    def heads(self, name: str = "") -> Iterator[str]:
        """How the calls can begin: up to the first one's name or, given that, its arguments."""
        for before in self.before:
            for layout in self.layouts:
                head = re.split(f"[{ARGUMENTS}{ID}{'' if name else NAME}]", before + layout)[0]
                yield head.replace(NAME, name).rstrip(" ") if name else head

    @cached_property
    def head_pattern(self) -> str:
        """Matches all of a call before its arguments. The last group that matches is its name."""
        heads = (re.escape(layout.partition(ARGUMENTS)[0]) for layout in self.layouts)
        either = "|".join(dict.fromkeys(heads))
        return f"(?:{either})".replace(NAME, f"({NAME_PATTERN})").replace(ID, ID_PATTERN)


def split_at(markers: tuple[str, ...], text: str) -> list[str]:
    """The text's markers and what lies between them."""
    return list(filter(None, re.split(f"({'|'.join(map(re.escape, markers)) or '(?!)'})", text)))
