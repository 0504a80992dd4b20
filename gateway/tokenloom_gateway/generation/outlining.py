"""Draws up the outline of a chat's answer: where reasoning, a format and calls may come."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenloom.runtime import outline as parts
from tokenloom.runtime.chat_formats import REASONING_FORMATS, TOOL_FORMATS
from tokenloom.runtime.chat_formats.base import ReasoningFormat, ToolFormat, split_at
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1 import worker_pb2
from tokenloom.v1.tokenizer_pb2 import ChatReport
from tokenloom_gateway.admission import chats
from tokenloom_gateway.dispatch.vocabulary import Vocabulary
from tokenloom_gateway.structured.checkers import CallableTool, Toolset

_OPENING_TOKENS = 32  # Of a prompt's end, in which its template may begin or skip the reasoning.
_Exit = tuple[parts.Part, str, parts.Part, str]


@dataclass(frozen=True)
class Outliner:
    request: pb.GenerateRequest
    report: ChatReport
    prompt: Sequence[int]
    max_new_tokens: int | None  # None: as many as fit.
    vocabulary: Vocabulary

    def outline(self) -> worker_pb2.Outline | None:
        """Without its grammar. None if the answer is only text, or only a format."""
        start, exits = self._start, dict.fromkeys(self._exits())
        if not exits:
            return None
        message = worker_pb2.Outline(
            start=start,  # type: ignore[arg-type]
            otherwise=parts.REFUSED if self._in_messages else self._answer,  # type: ignore[arg-type]
            reasoning_budget=self._budget if self._may_reason else None,
        )
        for source, signal, target, kept in exits:
            pieces = {"signal": self._pieces(signal), "kept": self._pieces(kept)}
            message.exits.add(source=source, target=target, **pieces)
        return message

    @cached_property
    def toolset(self) -> Toolset | None:
        if not (self._tools and (tools := chats.callable_tools(self.request.chat))):
            return None
        own = tuple(
            (text, id_) for text, id_ in self._markers.items() if text in self._tools.markers
        )
        listed = tuple(CallableTool(tool.name, tool.parameters, tool.strict) for tool in tools)
        return Toolset(self._tools.name, own, listed, self.request.chat.tool_choice.single)

    @cached_property
    def _tools(self) -> ToolFormat | None:
        return TOOL_FORMATS.get(self.report.formats.tools) if self.request.chat.tools else None

    @cached_property
    def _reasoning(self) -> ReasoningFormat | None:
        return REASONING_FORMATS.get(self.report.formats.reasoning)

    @cached_property
    def _markers(self) -> dict[str, int]:
        texts = (text for each in (self._tools, self._reasoning) if each for text in each.markers)
        return {
            text: self.vocabulary.added[text] for text in texts if text in self.vocabulary.added
        }

    def _pieces(self, text: str) -> str:
        return "".join(
            parts.marker(self._markers[each]) if each in self._markers else each
            for each in split_at(tuple(self._markers), text)
        )

    @property
    def _in_messages(self) -> bool:
        return bool(self._reasoning and self._reasoning.answer_opening)

    @property
    def _answer(self) -> parts.Part:
        """What the answer is if it calls nothing."""
        if self.request.chat.tool_choice.mode == pb.TOOL_MODE_REQUIRED:
            return parts.REFUSED
        return parts.FORMAT if self.request.HasField("format") else parts.TEXT

    @cached_property
    def _prompt_end(self) -> str:
        """As pieces. It takes in a last message that is continued."""
        begun = len(self.request.chat.messages[-1].content.encode()) * self.report.continued
        tokens, markers = self.prompt[-_OPENING_TOKENS - begun :], {*self._markers.values()}
        spelt = (parts.piece(each, self.vocabulary.bytes_of(each), markers) for each in tokens)
        return "".join(spelt).rstrip()

    @cached_property
    def _start(self) -> parts.Part:
        if reasoning := self._reasoning:
            opening, closing = map(self._pieces, (reasoning.opening, reasoning.closing))
            last = self.request.chat.messages[-1].content
            begun = self.report.continued and reasoning.opening in last
            unclosed = self._prompt_end.rfind(opening) > self._prompt_end.rfind(closing)
            if self._prompt_end.endswith(opening) or (begun and unclosed):
                return parts.REASONING
        return self._answer if self.report.continued else parts.START

    @cached_property
    def _may_reason(self) -> bool:
        if not self._reasoning or self._start != parts.START:
            return self._start == parts.REASONING
        if self.report.formats.opens_reasoning and self._answer != parts.TEXT:
            return False  # It is off. Under a mask, its opening would be the one way out to prose.
        return not self._prompt_end.endswith(self._pieces(self._reasoning.closing))

    @property
    def _budget(self) -> int | None:
        wanted = self.request.chat.reasoning
        if wanted.HasField("enabled") and not wanted.enabled:
            return 0  # For a model that reasons whatever its template says.
        if wanted.HasField("max_tokens"):
            return wanted.max_tokens
        if (budget := chats.EFFORTS.get(wanted.effort)) is None or not self.max_new_tokens:
            return budget
        return min(budget, self.max_new_tokens * 3 // 4)  # The rest is for the answer.

    def _exits(self) -> Iterator[_Exit]:
        reasoning, junctions = self._reasoning, {parts.START: ""}
        # A model that is not masked may put a space or line breaks before what it opens.
        unmasked = self._answer == parts.TEXT and not self._in_messages
        gaps = ("", " ", "\n", "\n\n") if unmasked else ("",)
        if reasoning and (self._may_reason or self._in_messages):
            junctions[parts.ANSWER] = reasoning.next_message
            yield from ((parts.START, gap + reasoning.opening, parts.REASONING, "") for gap in gaps)
            yield parts.REASONING, reasoning.closing, parts.ANSWER, ""
            if unmasked:  # A model whose reasoning was closed for it may close it again.
                yield parts.ANSWER, reasoning.closing, parts.ANSWER, ""
            yield parts.CLOSING, reasoning.before_closing + reasoning.closing, parts.ANSWER, ""
        for junction, before in junctions.items():
            for signal, target, kept in self._openings():
                yield from ((junction, gap + before + signal, target, kept) for gap in gaps)
        if reasoning and self._in_messages:
            yield parts.TEXT, reasoning.closing, parts.ANSWER, ""
        if self._tools and (opening := self._tools.opening):
            yield parts.TEXT, opening, parts.CALLS if self.toolset else parts.REFUSED, opening
        yield from ((parts.TEXT, marker, parts.REFUSED, "") for marker in self._banned_in_text())

    def _banned_in_text(self) -> Iterator[str]:
        """The markers with which a model would get around a limit."""
        own = self._reasoning.markers if self._reasoning else ()
        if self._reasoning and self._in_messages:
            yield own[0]
        elif self._reasoning and self._may_reason and self._budget is not None:
            yield self._reasoning.opening
        if self._tools and not self.toolset:
            yield from (m for m in self._tools.markers if m in self._markers and m not in own)

    def _openings(self) -> Iterator[tuple[str, parts.Part, str]]:
        """The ways in which the answer can begin, after any reasoning."""
        if (reasoning := self._reasoning) and self._in_messages and self._answer != parts.REFUSED:
            yield reasoning.answer_opening, self._answer, ""
            if self._answer == parts.TEXT and self.toolset:
                yield reasoning.remark_opening, parts.TEXT, ""
        if not (tools := self._tools) or not (self.toolset or self._answer == parts.TEXT):
            return
        # Where a call begins as any JSON object might, only a tool's name makes it one.
        by_name = self._answer == parts.FORMAT or not self.toolset
        for name in [tool.name for tool in self.request.chat.tools] if by_name else [""]:
            for head in tools.heads(name):
                head = tools.opening if tools.opening and head.startswith(tools.opening) else head
                if self.toolset or not self._in_messages:
                    yield head, parts.CALLS if self.toolset else parts.REFUSED, head


def binds(outline: worker_pb2.Outline) -> bool:
    """Whether a worker has to keep the answer to it. If not, it only tells the parts apart."""
    bound = any(each.target in (parts.CALLS, parts.REFUSED) for each in outline.exits)
    return bound or outline.otherwise != parts.TEXT or outline.HasField("reasoning_budget")
