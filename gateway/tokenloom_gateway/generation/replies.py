"""Parts a chat's answer into its reasoning, its text and its calls, a token at a time.

What it gives depends only on the tokens so far. So a stream adds up to the whole answer, and a
gateway that replays the received tokens goes on exactly where another left off.
"""

import codecs
import hashlib
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenloom.runtime import outline as parts
from tokenloom.runtime.chat_formats.base import ToolFormat
from tokenloom.runtime.outline import Outline
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.dispatch.vocabulary import Vocabulary
from tokenloom_gateway.generation.arguments import READERS, ArgumentReader
from tokenloom_gateway.generation.outputs import OutputText, joined_calls
from tokenloom_gateway.structured.checkers import Kinds

_THINKING = (parts.REASONING, parts.CLOSING)


@dataclass(frozen=True)
class ReplyForm:
    """What the outputs of one request share."""

    outline: Outline
    vocabulary: Vocabulary
    prompt: Sequence[int]
    begins_text: bool  # The answer does not continue the prompt's text.
    tools: ToolFormat | None = None
    kinds: Kinds | None = None

    @cached_property
    def spellings(self) -> dict[int, str]:
        """For `str.translate`, to make pieces bytes."""
        return {
            ord(parts.marker(token)): self.vocabulary.bytes_of(token).decode("latin-1")
            for token in self.outline.markers
        }

    @cached_property
    def prompt_hash(self) -> bytes:
        return hashlib.sha256(array("I", self.prompt)).digest()


class _Text:
    """One part's text. The line breaks that set it apart from another part are not its own."""

    def __init__(self) -> None:
        self.breaks = ""  # Held back.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = False

    def push(self, data: bytes, after_another: bool, final: bool = False) -> str:
        text = self.breaks + self._decoder.decode(data, final)
        if after_another and not self._begun:
            text = text.lstrip("\n")
        settled = text.rstrip("\n")
        self.breaks, self._begun = text[len(settled) :], self._begun or bool(settled)
        return settled


class _Calls:
    def __init__(self, form: ReplyForm, tools: ToolFormat, sample: str):
        self.count = 0
        self.news: list[pb.ToolCall] = []
        self._form, self._sample = form, sample
        self._kind = READERS[tools.syntax]
        self._head = re.compile(tools.head_pattern + self._kind.begins)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reader: ArgumentReader | None = None
        self._outside = ""  # Since the last arguments.

    def push(self, data: bytes) -> None:
        text = self._decoder.decode(data)
        while True:
            if not self._reader:
                self._outside += text
                if not (head := self._head.search(self._outside)):
                    return
                text = self._outside[head.end() :]
                self._reader = self._open(head[head.lastindex or 0])
            if arguments := self._reader.push(text):
                part = pb.ToolCall(index=self.count - 1, arguments=arguments)
                part.complete = self._reader.done
                self.news.append(part)
            if not self._reader.done:
                return
            text, self._outside, self._reader = self._reader.rest, "", None

    def _open(self, name: str) -> ArgumentReader:
        """The id is the same on any gateway, and differs from turn to turn."""
        own = f"{self._sample} {self.count} {name}".encode()
        call_id = f"call_{hashlib.sha256(self._form.prompt_hash + own).hexdigest()[:24]}"
        self.news.append(pb.ToolCall(index=self.count, id=call_id, name=name))
        self.count += 1
        return self._kind((self._form.kinds or {})[name])


class _Parser:
    """Stands in for a Detokenizer: it gives the text, and keeps the other parts aside."""

    def __init__(self, form: ReplyForm, sample: str):
        self.position = form.outline.start
        self.reasoning: list[str] = []
        self.reasoning_tokens = 0
        self.calls = _Calls(form, form.tools, sample) if form.tools else None
        self._form = form
        self._thought, self._said = _Text(), _Text()
        self._first, self._drops_space = True, False

    def push(self, ids: Iterable[int]) -> str:
        return "".join(map(self._push, ids))

    def unsettled(self) -> str:
        return "" if self.position.part == parts.CALLS else self._said.breaks

    def rest(self) -> str:
        part, held, _ = self.position
        if part in parts.JUNCTIONS:
            part = self._form.outline.fallback(part)
        text = self._take(part, held)
        self.reasoning.append(self._thought.push(b"", True, final=True))
        return text + self._said.push(b"", False, final=True) + self.unsettled()

    def _push(self, token: int) -> str:
        outline, vocabulary = self._form.outline, self._form.vocabulary
        spelling, before = vocabulary.bytes_of(token), self.position.part
        if self._first and spelling:  # As SentencePiece drops the space before a text.
            self._drops_space = self._form.begins_text and vocabulary.drops_space(token)
            self._first = False
        piece = parts.piece(token, spelling, outline.markers)
        self.position, spans = outline.advance(self.position, piece)
        self.reasoning_tokens += before in _THINKING or self.position.part in _THINKING
        return "".join(self._take(*span) for span in spans)

    def _take(self, part: parts.Part, pieces: str) -> str:
        data = pieces.translate(self._form.spellings).encode("latin-1")
        if self._drops_space and data:
            data, self._drops_space = data.removeprefix(b" " * (part == parts.TEXT)), False
        if part == parts.REASONING:
            continued = self._form.outline.start.part == part and not self._form.begins_text
            self.reasoning.append(self._thought.push(data, not continued))
        elif part in (parts.TEXT, parts.FORMAT):
            return self._said.push(data, part == parts.TEXT and self.reasoning_tokens > 0)
        elif part == parts.CALLS and self.calls:
            self.calls.push(data)
            return self._said.push(b"", False, final=True)
        return ""


class ReplyText(OutputText):
    """Stop strings apply to its text alone."""

    def __init__(self, form: ReplyForm, stops: Sequence[str], sample: str):
        """`sample` tells this output from others of the same prompt."""
        self._parser = _Parser(form, sample)
        super().__init__(self._parser, stops)

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    def fill(self, output: pb.Output) -> int:
        parser, calls = self._parser, self._parser.calls
        kept = super().fill(output)
        output.reasoning, parser.reasoning = "".join(parser.reasoning), []
        if calls and parser.position.part == parts.CALLS:
            output.text += self._stops.rest() if self._stops else ""
            output.tool_calls.extend(joined_calls(calls.news))
            calls.news.clear()
            if output.finish_reason == pb.FINISH_REASON_EOS:
                output.finish_reason = pb.FINISH_REASON_TOOL_CALLS
        return kept
