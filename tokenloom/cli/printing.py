"""Standard output: safe text, lines of JSON, tables, and answers in the order of their prompts."""

import dataclasses
import json
import re
import sys
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

import click

from tokenloom.client.results import Generation, Output

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


def write(text: str, dim: bool = False, err: bool = False) -> None:
    """To a terminal, control characters are shown rather than obeyed."""
    if (stream := sys.stderr if err else sys.stdout).isatty():
        text = _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)
        text = click.style(text, dim=True) if dim and text else text
    stream.buffer.write(text.encode())
    stream.buffer.flush()


def json_line(record: object) -> str:
    """One line, for any reader's idea of a line and for any terminal."""
    line = json.dumps(record, ensure_ascii=False)
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", line) + "\n"


def write_json(record: object) -> None:
    write(json_line(record))


def _whole(deltas: list[Generation]) -> Generation:
    parts: defaultdict[int, list[Output]] = defaultdict(list)
    for output in (output for delta in deltas for output in delta.outputs):
        parts[output.index].append(output)
    outputs = [
        dataclasses.replace(
            pieces[-1],
            text="".join(piece.text for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            token_ids=[token for piece in pieces for token in piece.token_ids],
            logprobs=[value for piece in pieces for value in piece.logprobs],
            alternatives=[best for piece in pieces for best in piece.alternatives],
        )
        for _, pieces in sorted(parts.items())
    ]
    last = deltas[-1]
    return dataclasses.replace(deltas[0], outputs=outputs, usage=last.usage, error=last.error)


class Printer(ABC):
    def __init__(self, prompts: Sequence[str]):
        self._prompts = prompts
        self._held: defaultdict[int, deque[Generation]] = defaultdict(deque)
        self._turn = 0
        self._deltas: list[Generation] = []  # Of the prompt whose turn it is.

    def add(self, delta: Generation) -> Iterator[Generation]:
        """Prints what can be printed, and yields each whole answer when its turn ends."""
        self._held[delta.prompt_index].append(delta)
        while self._held[self._turn]:
            self._deltas.append(delta := self._held[self._turn].popleft())
            if not delta.error:
                self._print_delta(delta, first=len(self._deltas) == 1)
            if delta.usage or delta.error:
                self._print_end(answer := _whole(self._deltas))
                self._turn, self._deltas = self._turn + 1, []
                yield answer

    def _print_delta(self, delta: Generation, first: bool) -> None:  # noqa: B027
        """For a printer that streams."""

    @abstractmethod
    def _print_end(self, answer: Generation) -> None: ...


class TextPrinter(Printer):
    """Streams a prompt's first output, and prints any others after it.

    Reasoning goes to standard error, so that a pipe gets the answer alone.
    """

    def __init__(self, prompts: Sequence[str], echo: bool, numbered: bool):
        super().__init__(prompts)
        self._echo = echo
        self._numbered = numbered
        self._reasoning = False  # Its last line is not ended yet.

    def _print_delta(self, delta: Generation, first: bool) -> None:
        if first:
            write("\n" if self._echo and self._turn else "")
            self._begin(0)
        self._reason(delta.reasoning, ended=bool(delta.text or delta.finish_reason))
        write(delta.text)

    def _print_end(self, answer: Generation) -> None:
        write("\n" if answer.outputs else "")
        for output in answer.outputs:
            if output.index:
                self._begin(output.index)
                self._reason(output.reasoning, ended=True)
                write(f"{output.text}\n")

    def _reason(self, text: str, ended: bool) -> None:
        if text or self._reasoning:
            write(text + "\n\n" * ended, dim=True, err=True)
            self._reasoning = not ended

    def _begin(self, index: int) -> None:
        write(f"[{index + 1}] " if self._numbered else "", dim=True)
        write(self._prompts[self._turn] if self._echo else "", dim=True)


class JsonPrinter(Printer):
    def _print_end(self, answer: Generation) -> None:
        record: dict[str, object] = {"prompt": self._prompts[self._turn]}
        if answer.error:
            record["error"] = {"code": answer.error.code.name, "message": answer.error.message}
        else:
            record |= dataclasses.asdict(answer)
            del record["prompt_index"], record["request_id"], record["error"]
        write_json(record)


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Plain columns, which read well on a terminal and split well in a script."""
    lines = [list(titles), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("   ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)
