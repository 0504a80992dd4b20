"""A response and its events in OpenAI's shapes."""

import json
import re
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from pydantic_core import from_json

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.http.blocks import Block, BlockAnswer
from tokenloom_gateway.http.errors import HttpError
from tokenloom_gateway.http.reply import Event
from tokenloom_gateway.http.responses.request import CUSTOM_INPUT, NAMES, ResponsesBody

# The parameters that a response repeats, with what it shows for one that was left out.
_REPEATED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "metadata": {},
    "text": {"format": {"type": "text"}},
}
# For each type of item: its ids' prefix, what its events are about, and its text's name in them.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}

_CHARACTER = r'[^"\\]|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....'
# The opening of a custom call's arguments, and then as many whole characters as its text has.
_INPUT = re.compile(rf'(\{{"{CUSTOM_INPUT}": ?")((?:{_CHARACTER})*)')


class ResponseAnswer(BlockAnswer):
    def __init__(self, members: dict[str, Any]):
        body = ResponsesBody.read(members)
        super().__init__(body.request(), NAMES, body.stream)
        self._tools = {tool.name: offered for tool, offered in body.offered}
        given = {name: members[name] for name in _REPEATED if members.get(name) is not None}
        self._settings = _REPEATED | given | {"created_at": int(time.time()), "store": False}
        self._numbers = count()
        self._unread = ""  # Of the last custom call's arguments.

    def begun(self) -> Iterator[Event]:
        yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def opened(self, block: Block) -> Iterator[Event]:
        self._unread = ""
        item = self._item(block) | {"status": "in_progress"}
        item |= {} if block.kind == "call" else {"content": []}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block))

    def grown(self, block: Block, text: str) -> Iterator[Event]:
        if (kind := self._type(block)) == "custom_tool_call":
            self._unread += text
            if not (found := _INPUT.match(self._unread)):
                return
            text, self._unread = json.loads(f'"{found[2]}"'), found[1] + self._unread[found.end() :]
        if text:
            yield self._about(block, f"{_ITEMS[kind][1]}.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Event]:
        """Agents run a call when it is done, so one that was cut never is."""
        if block.kind == "call" and block.cut:
            return
        _, subject, name = _ITEMS[self._type(block)]
        yield self._about(block, f"{subject}.done", **{name: self._text(block)})
        if block.kind != "call":
            yield self._about(block, "content_part.done", part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def ended(self) -> Iterator[Event]:
        yield self._event((response := self.whole())["status"], response=response)

    def failed(self, error: HttpError) -> Iterator[Event]:
        problem = error.body["error"]
        yield problem | {"type": "error", "sequence_number": next(self._numbers), "error": problem}
        cause = {"code": "server_error", "message": str(error)}
        failure = {"status": "failed", "error": cause, "output": []}
        yield self._event("failed", response=self.whole() | failure)

    def whole(self) -> dict[str, Any]:
        reason, usage = self.last.finish_reason, self.usage
        cut = reason == pb.FINISH_REASON_LENGTH
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        return self._settings | {
            "id": f"resp_{self.id}",
            "object": "response",
            "model": self.model,
            "status": "incomplete" if cut else "completed" if reason else "in_progress",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [*map(self._item, self.blocks)],
            "usage": counts if reason else None,
        }

    def _event(self, kind: str, **members: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | members

    def _about(self, block: Block, kind: str, **members: Any) -> Event:
        members |= {} if block.kind == "call" else {"content_index": 0}
        members |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, item_id=self._id(block), output_index=block.index, **members)

    def _type(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if self._tools[block.call.name].custom else "function_call"
        return "message" if block.kind == "text" else "reasoning"

    def _id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}_{self.id}_{block.index}"

    def _text(self, block: Block) -> str:
        if self._type(block) != "custom_tool_call":
            return block.text
        so_far = from_json(block.text or "{}", allow_partial="trailing-strings")
        return str(so_far.get(CUSTOM_INPUT, ""))

    def _item(self, block: Block) -> dict[str, Any]:
        kind, status = self._type(block), "incomplete" if block.cut else "completed"
        item: dict[str, Any] = {"type": kind, "id": self._id(block), "status": status}
        if block.kind != "call":
            own: dict[str, Any] = {"role": "assistant"} if block.kind == "text" else {"summary": []}
            return item | own | {"content": [_part(block)]}
        _, namespace, name = self._tools[block.call.name]
        item |= {"call_id": block.call.id, "name": name, _ITEMS[kind][2]: self._text(block)}
        return item | ({"namespace": namespace} if namespace else {})


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
