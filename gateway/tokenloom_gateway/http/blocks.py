"""Sends one chat's answer as blocks that open, grow and close, as Responses and Messages do."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.catalog import Route
from tokenloom_gateway.generation.generator import Generator
from tokenloom_gateway.http.errors import HttpError
from tokenloom_gateway.http.reply import Event, Reply, to_json
from tokenloom_gateway.telemetry import calls


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: pb.ToolCall  # Its id and name, and whether it is complete.
    cut: bool = False  # The token limit ended it.
    written: io.StringIO = field(default_factory=lambda: io.StringIO(newline=""))

    @property
    def text(self) -> str:
        """A call's arguments."""
        return self.written.getvalue()


class BlockAnswer(ABC):
    """An API gives the events. The whole answer is made of the same blocks."""

    def __init__(self, request: pb.GenerateRequest, names: Mapping[str, str], stream: bool):
        """`names` has the parameters for those of the request's fields that are named otherwise."""
        self.blocks: list[Block] = []
        self.model, self.id = "", ""
        self.usage, self.last = pb.Usage(), pb.Output()
        self.request, self._names, self._stream = request, names, stream

    @abstractmethod
    def begun(self) -> Iterable[Event]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> Iterable[Event]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def ended(self) -> Iterable[Event]: ...

    @abstractmethod
    def failed(self, error: HttpError) -> Iterable[Event]: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    async def send(self, generator: Generator, caller: Caller, reply: Reply) -> None:
        self.id, reply.failure_events = calls.current().id, self.failed
        try:
            await self.follow(generator, caller, reply)
        except RequestError as error:
            raise HttpError.of(error, self._names) from None
        if not self._stream:
            await reply.whole(self.body())

    def body(self) -> bytes:
        return to_json(self.whole())

    async def follow(self, generator: Generator, caller: Caller, reply: Reply) -> None:
        deltas = generator.stream(self.request, caller, self._note_prompt)
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                if (events := list(self._events(delta))) and self._stream:
                    await reply.named_events(events)

    def _note_prompt(self, route: Route, ids: list[int]) -> None:
        self.model, self.usage.prompt_tokens = route.model, len(ids)

    def _events(self, delta: pb.GenerateResponse) -> Iterator[Event]:
        if delta.fingerprint:
            yield from self.begun()
        for self.last in delta.outputs:
            yield from self._add("reasoning", self.last.reasoning, pb.ToolCall())
            yield from self._add("text", self.last.text, pb.ToolCall())
            for call in self.last.tool_calls:
                yield from self._add("call", call.arguments, call)
        if delta.HasField("usage"):
            self.usage.CopyFrom(delta.usage)
            for block in self.blocks[-1:]:
                at_limit = self.last.finish_reason == pb.FINISH_REASON_LENGTH
                block.cut = at_limit and not block.call.complete
                yield from self.closed(block)
            yield from self.ended()

    def _add(self, kind: Any, text: str, call: pb.ToolCall) -> Iterator[Event]:
        if not text:
            return
        if not self.blocks or self.blocks[-1].kind != kind or call.id:
            for block in self.blocks[-1:]:
                yield from self.closed(block)
            self.blocks.append(
                Block(kind, len(self.blocks), pb.ToolCall(id=call.id, name=call.name))
            )
            yield from self.opened(self.blocks[-1])
        block = self.blocks[-1]
        block.written.write(text)
        block.call.complete = call.complete
        yield from self.grown(block, text)
