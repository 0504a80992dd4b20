"""Prints a batch's answers in the order of its prompts, streaming the one whose turn it is."""

import dataclasses
import json
import re
import sys
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import click

from tokenloom.client.results import Generation

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str, dim: bool = False) -> None:
    """To a terminal, control characters are shown rather than obeyed."""
    if sys.stdout.isatty():
        text = _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)
        text = click.style(text, dim=True) if dim else text
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


class Printer(ABC):
    def __init__(self, prompts: Sequence[str]):
        self._prompts = prompts
        self._held: defaultdict[int, deque[Generation]] = defaultdict(deque)
        self._turn = 0
        self._deltas: list[Generation] = []  # Of the prompt whose turn it is.

    def add(self, delta: Generation) -> Iterator[Generation]:
        """Prints what can be printed, and yields each failure when its turn comes."""
        self._held[delta.prompt_index].append(delta)
        while self._held[self._turn]:
            self._deltas.append(delta := self._held[self._turn].popleft())
            done = bool(delta.usage or delta.error)
            self._print(self._prompts[self._turn], self._deltas, done)
            if done:
                self._turn, self._deltas = self._turn + 1, []
            if delta.error:
                yield delta

    @abstractmethod
    def _print(self, prompt: str, deltas: list[Generation], done: bool) -> None:
        """Called for each new delta, which is the last in the list."""


class TextPrinter(Printer):
    def __init__(self, prompts: Sequence[str], echo: bool):
        super().__init__(prompts)
        self._echo = echo

    def _print(self, prompt: str, deltas: list[Generation], done: bool) -> None:
        if deltas[0].error:
            return
        if self._echo and len(deltas) == 1:
            write("\n" if self._turn else "")
            write(prompt, dim=True)
        write(deltas[-1].text + ("\n" if done else ""))


class JsonPrinter(Printer):
    def _print(self, prompt: str, deltas: list[Generation], done: bool) -> None:
        if not done:
            return
        last = deltas[-1]
        line: dict[str, object] = {"prompt": prompt}
        if last.error:
            line["error"] = {"code": last.error.code.name, "message": last.error.message}
        elif last.usage:
            output = {
                "text": "".join(delta.text for delta in deltas),
                "token_ids": [token for delta in deltas for token in delta.token_ids],
                "finish_reason": last.finish_reason,
            }
            line |= {"outputs": [output], "usage": dataclasses.asdict(last.usage)}
            line["fingerprint"] = deltas[0].fingerprint
        write(json.dumps(line, ensure_ascii=False) + "\n")
